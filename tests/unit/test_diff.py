"""The properties of the one differ, on generated listings."""

import posixpath

from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernel.hostfs.diff import Baseline, SideChanges, diff, diff_three_way
from sandbox_kernel.hostfs.safe_dir import FileStat

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

# "a-" and "a." sort between "a" and "a/a". Few names and sizes make the listings overlap.
paths = st.lists(st.sampled_from(["a", "a-", "a.", "b"]), min_size=1, max_size=2).map("/".join)
stats = st.builds(FileStat, st.just(0o100644), st.integers(0, 1), st.integers(0, 1), st.just(0))
listings = st.dictionaries(paths, stats, max_size=12)
edits = st.dictionaries(paths, st.none() | stats, max_size=6)

REVERSED = {"added": "deleted", "modified": "modified", "deleted": "added"}


def edited(listing, changes):
    return {path: entry for path, entry in (listing | changes).items() if entry is not None}


def test_each_kind_of_change_is_named():
    old = {"same": 0, "edited": 0, "gone": 0}
    new = {"same": 0, "edited": 1, "new": 0}
    assert diff(old, new) == {"edited": "modified", "gone": "deleted", "new": "added"}


@seeded
@given(listings, listings)
def test_the_changes_turn_the_old_listing_into_the_new_and_none_is_needless(old, new):
    changes = diff(old, new)
    assert edited(old, {path: new.get(path) for path in changes}) == new
    for path, kind in changes.items():
        assert old.get(path) != new.get(path)
        assert (path in old, path in new) == (kind != "added", kind != "deleted")


@seeded
@given(listings, listings)
def test_swapping_the_listings_reverses_each_change(old, new):
    assert diff(new, old) == {path: REVERSED[kind] for path, kind in diff(old, new).items()}


@seeded
@given(listings, listings)
def test_a_folder_comes_before_its_content(old, new):
    order = list(diff(old, new))
    assert order == sorted(order)
    for index, path in enumerate(order):
        assert posixpath.dirname(path) not in order[index:]


@seeded
@given(listings, listings)
def test_only_unequal_entries_get_a_closer_look_and_each_only_once(old, new):
    asked = []

    def has_same_size(path, before, after):
        assert (before, after) == (old[path], new[path])
        asked.append(path)
        return before.size == after.size

    changes = diff(old, new, has_same_size)
    assert asked == sorted(path for path in old.keys() & new.keys() if old[path] != new[path])
    old_sizes = {path: entry.size for path, entry in old.items()}
    new_sizes = {path: entry.size for path, entry in new.items()}
    assert changes == diff(old_sizes, new_sizes)


@seeded
@given(listings, listings, edits, edits)
def test_each_change_is_laid_to_the_side_that_made_it(old_host, old_guest, host_edits, guest_edits):
    baselines = {path: Baseline(old_host.get(path), old_guest.get(path)) for path in old_host | old_guest}
    host = edited(old_host, host_edits)
    guest = edited(old_guest, guest_edits)

    def effect(listing, changes, path):
        if path not in changes or changes[path] == listing.get(path):
            return None
        if changes[path] is None:
            return "deleted"
        return "modified" if path in listing else "added"

    expected = [
        (path, SideChanges(effect(old_host, host_edits, path), effect(old_guest, guest_edits, path)))
        for path in sorted(host_edits | guest_edits)
    ]
    assert list(diff_three_way(baselines, host, guest).items()) == [row for row in expected if any(row[1])]
    assert diff_three_way(baselines, old_host, old_guest) == {}

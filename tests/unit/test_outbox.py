"""Skipping replaced outputs never changes what a frontend ends up showing, and floods stay bounded."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_kernel.gateway.relay.backlog import Backlog, Overflow
from sandbox_kernel.outputs import budget
from sandbox_kernel.outputs.budget import OutputBudget
from sandbox_kernel.outputs.outbox import Outbox
from sandbox_kernel.outputs.redraws import RedrawTracker

MIB = 1 << 20


class Line:
    """The way from a kernel to Jupyter, with a clock that stands still."""

    def __init__(self, growth=0):
        self.sent = []
        self.cuts = []
        self.size = 0
        self.growth = growth
        self.budget = OutputBudget(lambda: 0)
        self.budget.renew("cell")
        self.redraws = RedrawTracker()
        self.outbox = Outbox(self.budget, lambda: self.cuts.append(1))

    def publish(self, type, content, size=0, is_behind=False):
        self.outbox.add((type, content), type, "cell", size, self.redraws.read(type, "cell", content))
        self.send(is_behind)

    def send(self, is_behind=False):
        while entry := self.outbox.take(is_behind):
            self.outbox.charge(entry, self.growth)
            self.sent.append(entry.item)
            self.size += entry.cost + self.growth

    def end(self, is_last=True):
        self.outbox.flush(is_last)
        self.send()


def update(widget, **state):
    return "comm_msg", {"comm_id": widget, "data": {"method": "update", "state": state}}


def shown_by_a_frontend(messages):
    areas = {"cell": [], "a": [], "b": []}
    waits = dict.fromkeys(areas, False)
    captures = ["cell"]
    states = {}
    for type, content in messages:
        where = captures[-1]
        if type == "comm_msg":
            state = content["data"]["state"]
            if state.get("msg_id"):
                captures.append(content["comm_id"])
            elif "msg_id" in state:
                captures.remove(content["comm_id"])
            states.setdefault(content["comm_id"], {}).update({k: v for k, v in state.items() if k != "msg_id"})
        elif type == "update_display_data":
            states[content["transient"]["display_id"]] = content["data"]
        elif type == "clear_output" and content["wait"]:
            waits[where] = True
        else:
            if waits[where] or type == "clear_output":
                areas[where] = []
                waits[where] = False
            if (
                content.get("text", "").startswith("\r")
                and areas[where]
                and areas[where][-1].get("text", "")[:1] == "\r"
            ):
                areas[where].pop()
            areas[where] += [content] * (type != "clear_output")
    return areas, {key: state for key, state in states.items() if state}


NUMBERS = st.integers(0, 9)
PLAIN = st.one_of(
    st.booleans().map(lambda wait: ("clear_output", {"wait": wait})),
    NUMBERS.map(lambda n: ("display_data", {"data": n})),
    NUMBERS.map(lambda n: ("stream", {"name": "stdout", "text": f"\r{n}"})),
    NUMBERS.map(lambda n: ("stream", {"name": "stdout", "text": f"{n}\n"})),
    NUMBERS.map(lambda n: ("update_display_data", {"data": n + 1, "transient": {"display_id": f"d{n % 2}"}})),
    NUMBERS.map(lambda n: update("slider", **{"value" if n % 2 else "max": n})),
).map(lambda message: [message])


def blocks(parts):
    return st.lists(parts, max_size=8).map(lambda lists: [message for messages in lists for message in messages])


def captured(widget, parts):
    return blocks(parts).map(lambda inner: [update(widget, msg_id="cell"), *inner, update(widget, msg_id="")])


@given(blocks(PLAIN | captured("a", PLAIN | captured("b", PLAIN)) | captured("b", PLAIN)), st.integers(0, 20))
def test_outputs_that_wait_end_up_showing_what_all_of_them_would(messages, on_time):
    line = Line()
    for number, message in enumerate(messages):
        line.publish(*message, is_behind=number >= on_time)
    line.end()
    assert (shown_by_a_frontend(line.sent), line.cuts) == (shown_by_a_frontend(messages), [])


def test_every_frame_goes_while_the_allowance_lasts_and_then_only_the_last():
    line = Line()
    for count, expected in ((900, 900), (5000, budget.REDRAW_BURST // 202_048 + 2)):
        for number in range(count):
            line.publish("clear_output", {"wait": True})
            line.publish("display_data", {"data": number}, 200_000)
        line.end()
        assert (len(line.sent) // 2, line.sent[-1], line.cuts) == (expected, ("display_data", {"data": count - 1}), [])


def test_a_flood_in_an_output_widget_does_not_swallow_what_comes_after_it():
    line = Line()
    line.publish(*update("a", msg_id="cell"))
    for number in range(300):
        if number == 200:
            line.publish(*update("a", msg_id=""))
        line.publish("display_data", {"data": number}, MIB)
    line.end()
    assert shown_by_a_frontend(line.sent)[0]["cell"] == [{"data": number} for number in range(292, 300)]


@pytest.mark.parametrize("size", [0, MIB, 60 * MIB])
@pytest.mark.parametrize("growth", [0, 6 * MIB])
@pytest.mark.parametrize("clears_every", [2, 100, 10**9])
def test_no_mix_of_outputs_clears_and_false_ends_is_unbounded(size, growth, clears_every):
    line = Line(growth)
    for number in range(3000):
        if number % clears_every == 0:
            line.publish("clear_output", {"wait": False})
        line.publish("display_data", {"data": number}, size)
        if number % 7 == 0:
            line.end(is_last=False)
    line.end()
    assert line.sent[-1] == ("display_data", {"data": 2999})
    assert line.size < 2 * budget.BURST + budget.REDRAW_BURST + 3 * (size + MIB) + 6 * growth


def test_a_backlog_that_overflows_keeps_its_start_and_its_end():
    payload = bytes(MIB)
    sent = [[b"%d" % number, payload] for number in range(300)]

    async def pass_through():
        backlog, pending, received = Backlog(), iter(sent), []

        async def receive():
            if frames := next(pending, None):
                return frames
            raise EOFError

        await backlog.fill(receive)
        while True:
            try:
                received.append(int((await backlog.receive())[0]))
            except Overflow:
                received.append("cut")
            except EOFError:
                return received

    assert asyncio.run(pass_through()) == [*range(127), "cut", *range(293, 300)]

"""Which of a conda environment's variables and scripts are taken for keys."""

import json

import pytest

from sandbox_kernel.planning import conda
from sandbox_kernel.policy.credential_files import first_key, looks_like_a_key


@pytest.mark.parametrize(
    ("name", "value", "is_one"),
    [
        ("OPENAI_API_KEY", "x", True),
        ("hf_token", "x", True),
        ("PGPASSWORD", "x", True),
        ("DB_PASS", "x", True),
        ("DATABASE_URL", "postgres://me:pass@db.test/sales", True),
        ("BLOB", "https://store.test/a?sig=abc", True),
        ("WANDB", "0123456789abcdef0123456789abcdef01234567", True),
        ("DATABASE_URL", "postgres://db.test/sales", False),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("KERAS_BACKEND", "jax", False),
        ("LD_LIBRARY_PATH", "/usr/local/cuda-12.4/lib64:/usr/lib/x86_64-linux-gnu", False),
    ],
)
def test_a_variable_is_judged_alike_in_a_script(name, value, is_one):
    script = f"#!/bin/sh\nexport {name}='{value}'\n"
    assert (looks_like_a_key(name, value), bool(first_key(script))) == (is_one, is_one)


def test_the_key_is_named_and_pass_env_excuses_only_its_own_line():
    script = "export DATA=/data\nexport MAX_TOKENS=100\n"
    assert (first_key(script), first_key(script, ["MAX_TOKENS"])) == ("MAX_TOKENS", None)
    assert first_key(f"{script}# was https://me:pass@db.test", ["MAX_TOKENS"]) == "line 3"
    assert first_key("export MAX_TOKENS=1 DB=https://me:pass@db.test", ["MAX_TOKENS"]) == "line 1"


def test_a_packages_script_is_run_whatever_it_looks_like_and_a_huge_one_of_the_users_is_not(tmp_path):
    (folder := tmp_path / "etc/conda/activate.d").mkdir(parents=True)
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta/tool-1-0.json").write_text(json.dumps({"files": ["etc/conda/activate.d/tool.sh"]}))
    for name, text in {"tool": "SORT_KEY=name", "mine": "SORT_KEY=name", "huge": "#" * (conda.MAX_FILE + 1)}.items():
        (folder / f"{name}.sh").write_text(text)
    found = conda.CondaPlan()
    assert [script["path"] for script in conda._scripts(str(tmp_path), True, found)] == [f"{folder}/tool.sh"]
    assert found.hidden == [f"{folder}/huge.sh", f"{folder}/mine.sh"]


def test_nothing_is_sent_from_outside_the_environment(tmp_path):
    (folder := tmp_path / "env/etc/conda/activate.d").mkdir(parents=True)
    (tmp_path / "private").write_text("export PLAIN=1")
    (folder / "env_vars.sh").symlink_to(tmp_path / "private")
    assert [script["text"] for script in conda._scripts(f"{tmp_path}/env", True, conda.CondaPlan())] == [None]
    (tmp_path / "private").replace(folder / "env_vars.sh")
    assert conda._scripts(f"{tmp_path}/env", True, conda.CondaPlan())[0]["text"] == "export PLAIN=1"

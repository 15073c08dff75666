"""Set-ups in which isolation would quietly achieve nothing are pointed out, and no others."""

import sys

import miopen_kit as kit
import pytest
from miopen_kit import CACHE, DB, launched, put, python, run

from lanewise_miopen.cli import main
from lanewise_miopen.workers import pitfalls
from lanewise_miopen.workers.session import Session

SPAWNING = """
import multiprocessing, os, sys, tempfile, time
sys.path.append({tests!r})
import lanewise_miopen, miopen_kit as kit
if {isolates}:
    lanewise_miopen.isolate({store!r})

def rank():
    kit.learn("child")
    time.sleep({seconds})

if __name__ == "__main__":
    tempfile.tempdir = "/tmp"  # The fork server's socket needs a shorter path than the test's own.
    child = multiprocessing.get_context({way!r}).Process(target=rank)
    child.start()
    child.join()
    print(os.path.exists(os.path.join(os.environ[kit.DB], kit.FIND)))
"""


@pytest.mark.parametrize(
    ("line", "sets"),
    [
        (f'export {DB}="/tmp/my-miopen-cache"', True),
        (f"{CACHE}=${{{DB}}} python train.py", True),
        (f"setenv {DB} /tmp/x", True),
        (f"os.environ['{DB}'] = folder", True),
        (f"# export {DB}=/tmp/x", False),
        (f'export {DB}="${{{DB}:-/tmp/x}}"', False),
        (f"echo {DB}=${DB}; ls ${CACHE}", False),
        (f"assert os.environ['{DB}'] == folder", False),
        (f"os.environ.setdefault('{DB}', folder)", False),
    ],
)
def test_a_script_that_sets_a_variable_is_named(tmp_path, line, sets):
    script = put(tmp_path, f"#!/bin/sh\n{line}\n", "job") / "job"
    said = [message.partition(" sets ")[0] for message in pitfalls.in_command(["sh", str(script)])]
    assert said == [str(script)] * sets


def test_a_variable_set_out_of_sight_shows_in_the_running_command(tmp_path, store):
    put(tmp_path, f"export {DB}=/elsewhere", "site.sh")
    process = kit.start(*launched(store, "sh", "-c", f". {tmp_path}/site.sh; cat"))
    assert f"the command sets {DB} itself" in process.stderr.readline()
    assert process.communicate("")[1] == ""
    assert run(*launched(store, "env", f"{DB}=x", "sleep", "0.4")).stderr.count(DB) == 1
    isolate = f"import lanewise_miopen as m; m.isolate({str(store)!r}); os.environ[kit.CACHE] = 'x'"
    assert f"this program sets {CACHE}" in run(*python(isolate)).stderr


def test_a_store_that_will_not_last(tmp_path, store, monkeypatch, mount, capsys):
    assert Session(store).take_messages() == []
    with monkeypatch.context() as patch:
        patch.setenv(DB, str(tmp_path / "tmp/my-miopen-cache"))
        (message,) = Session().take_messages()
        assert "my-miopen-cache is local to this node" in message
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert len(Session(store).take_messages()) == 1
    main(["doctor", "--store", str(store)])
    assert "local to this node" in capsys.readouterr().out
    mount(store)
    assert Session(store).take_messages() == []


def test_a_named_store_that_does_not_exist(tmp_path, capsys):
    typo = tmp_path / "stroe"
    for command in ("show", "doctor", "prune"):
        assert main([command, "--store", str(typo)]) == 0
        assert f"{typo} does not exist" in capsys.readouterr().err
    assert f"{typo} does not exist" in Session(typo).take_messages()[0]
    assert Session(typo).take_messages() == Session().take_messages() == []


def test_a_launcher_inside_ours_shares_one_cache():
    assert "torchrun starts share" in next(pitfalls.in_command(["/bin/torchrun", "train.py"]))
    assert not list(pitfalls.in_command(["srun", "lanewise-miopen", "run", "--", "x"]))


@pytest.mark.parametrize(
    ("way", "isolates", "shared"),
    [
        ("spawn", "True", False),
        ("forkserver", "True", False),
        ("spawn", "__name__ == '__main__'", True),
        ("spawn", "False", True),
    ],
)
def test_spawned_children_have_their_own_folders_or_are_said_to_share(
    tmp_path, store, way, isolates, shared
):
    under_launcher = isolates == "False"
    fields = {"tests": str(kit.Path(kit.__file__).parent), "store": str(store), "way": way}
    script = SPAWNING.format(isolates=isolates, seconds=int(under_launcher) * 2, **fields)
    command = [sys.executable, put(tmp_path, script, "train.py") / "train.py"]
    done = run(*(launched(store, *command) if under_launcher else command))
    assert ("shared their parent's" in done.stderr, done.stdout) == (shared, f"{shared}\n")
    assert kit.learned(store) == {"child"}


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("lanewise-miopen ")


@pytest.mark.parametrize(
    ("option", "message"),
    [("--merge-every=soon", "seconds from 0"), ("--also=triton,xla", "inductor, comgr, not 'xla'")],
)
def test_a_bad_option_is_refused_before_the_command_starts(capsys, option, message):
    assert main(["run", option, "--", "true"]) == 2
    assert message in capsys.readouterr().err

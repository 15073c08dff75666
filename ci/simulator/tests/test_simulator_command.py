"""The command line and the build, as far as they need no compiler."""

import pytest

from ci.simulator import __main__ as command
from ci.simulator import build


def test_what_follows_the_script_is_the_scripts():
    options, rest = command.parse(["--target", "gfx950", "--run", __file__, "--target", "x", "-k"])
    assert (options.target, options.run, rest) == ("gfx950", [__file__, "--target", "x", "-k"], [])


def test_other_arguments_go_to_pytest():
    options, rest = command.parse(["-k", "a or b", "--no-execute", "--no-header", "tests"])
    assert (options.no_execute, rest) == (True, ["-k", "a or b", "--no-header", "tests"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--run"], "needs a Python script"),
        (["--run", "nonesuch.py"], "nonesuch.py"),
        (["-x", "--run", __file__], "no use: -x"),
        (["--target", "gfx1100"], "gfx1100"),
    ],
)
def test_bad_arguments_are_named(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        command.parse(arguments)
    assert cause in capsys.readouterr().err


def test_opcodes_lose_their_suffix_and_vop3_keeps_only_its_own():
    enums = (
        "class VOP2Op(ReprEnum):\n  V_ADD_F32_E32 = 1\n\n"
        "class VOP3Op(ReprEnum):\n  V_ADD_F32_E64 = 257\n  V_FMA_F32 = 459\n\n"
        "class VOP3SDOp(ReprEnum):\n  V_DIV_SCALE_F32 = 480\n\n"
        "class MTBUFOp(ReprEnum):\n  TBUFFER_LOAD_FORMAT_X = 0\n"
    )
    assert build.opcode_table(enums).splitlines() == [
        '{VOP2, 1, "v_add_f32"},',
        '{VOP3, 459, "v_fma_f32"},',
        '{VOP3, 480, "v_div_scale_f32"},',
    ]


def test_a_failed_build_is_not_kept_and_a_good_one_is(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_SIMULATOR_CACHE", str(tmp_path))

    def fail(folder):
        (folder / "half").touch()
        build.run("false")

    with pytest.raises(build.BuildError, match="`false` failed"):
        build.built_once("thing", [1], fail)
    folder = build.built_once("thing", [1], lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]
    assert build.built_once("thing", [1], fail) == folder
    assert build.built_once("thing", [2], lambda folder: None) != folder

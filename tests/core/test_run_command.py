import pytest

SCRIPT = "import sys, helper\nprint(__name__, sys.argv[1:], 'gpuguard' in sys.modules)\nsys.exit(7)"


@pytest.fixture
def computer(machine):
    computer = machine()
    for folder in (computer.scratch, computer.scratch / "my scripts"):
        folder.mkdir(exist_ok=True)
        (folder / "helper.py").write_text("")
        (folder / "train.py").write_text(SCRIPT)
    return computer


@pytest.mark.parametrize("target", [["my scripts/train.py"], ["-m", "train"]])
def test_the_target_runs_as_python_would_run_it(computer, target):
    arguments = ["-m", "x", "--help", "--", "a b"]
    outcome = computer.python("-m", "gpuguard", "run", *target, *arguments, check=False)
    assert (outcome.status, outcome.output.strip()) == (7, f"__main__ {arguments} True")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name a script"), (["absent.py"], "cannot open 'absent.py'"), (["-m", "absent"], "no module named 'absent'")],
)
def test_a_missing_target_is_a_usage_error(computer, arguments, message):
    outcome = computer.python("-m", "gpuguard", "run", *arguments, check=False)
    assert outcome.status == 2
    assert message in outcome.output

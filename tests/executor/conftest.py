import pytest
import torch

from gpuguard._machine.packages import installed_version

collect_ignore_glob = [] if (installed_version("triton") or "").startswith("3") else ["test_*.py"]


@pytest.fixture(autouse=True)
def audited(monkeypatch):
    """The optimiser trusts what each step declares, so hold every step of every test to it."""
    from gpuguard._executor.runtime import plans, tape
    from gpuguard._executor.runtime.steps import Kind

    def audit(step):
        def function(*arguments, **keywords):
            result = step.function(*arguments, **keywords)
            assert (result.shape, result.dtype) == (step.shape, step.dtype), step
            if step.kind is not Kind.VIEW and not keywords:
                operands = [argument.untyped_storage() for argument in arguments if torch.is_tensor(argument)]
                assert result.untyped_storage().data_ptr() not in [storage.data_ptr() for storage in operands], step
            return result

        return step if step.kind in (Kind.COPY, Kind.WRITE, Kind.EFFECT) else step._replace(function=function)

    def schedule(*arguments, original=tape.schedule):
        segment = original(*arguments)
        segment.calls = [(audit(step), dead) for step, dead in segment.calls]
        return segment

    monkeypatch.setattr(tape, "schedule", schedule)
    plans.clear()
    torch.manual_seed(0)


@pytest.fixture(params=[True, False], ids=["", "no-rewrites"])
def either_rewrites(request, monkeypatch):
    from gpuguard._core.policy import settings

    monkeypatch.setattr(settings, "rewrites", request.param)


@pytest.fixture
def batch_elements(monkeypatch):
    """Call it to make batches so small that a small grid needs several."""
    from gpuguard._executor import grid

    return lambda count: monkeypatch.setattr(grid, "CPU_BATCH_ELEMENTS", count)

"""Scripts whose first reach for CUDA decides something."""

import os
import sys
from unittest import mock

import torch

import gpuguard
from gpuguard._compat.architectures import Target
from gpuguard._machine import torch_build
from tests.jobs.device import attach_arithmetic


def become_a_cpu_build():
    """Take out of torch what a CPU wheel lacks, so that torch's own code raises as it does there."""
    gpuguard.uninstall()
    torch.version.cuda = None
    for name in ("_cuda_getDeviceCount", "_cuda_init", "_cuda_setDevice"):
        delattr(torch._C, name)
    gpuguard.install()


def hard_codes(where="cuda"):
    total = (torch.ones(2).to(where) + 1).sum()
    is_moved = total.is_cuda and total.untyped_storage().device.type == "cpu"
    return ["moved" if is_moved else total.device.type, total.item()]


def asks():
    return hard_codes("cuda" if torch.cuda.is_available() else "cpu")


def sets_the_device():
    torch.cuda.set_device(0)
    return [torch.cuda.current_device(), torch.cuda.device_count()]


def uses_only_the_cpu():
    weight = torch.zeros(2, requires_grad=True)
    torch.manual_seed(0)
    weight.sum().backward()
    torch.cuda.empty_cache()
    torch.cuda.device_count()
    has_started = torch.cuda.is_initialized()
    with torch.autocast("cpu"), torch.autocast("cuda"):  # torch asks for CUDA here, on its own account
        product = torch.ones(2, 2) @ torch.ones(2, 2)
    return [has_started, str(product.dtype), weight.cpu() is weight and not _modes()]


def asks_and_keeps_its_own_path():
    """As ComfyUI does: it chooses the CPU, and still makes some calls of `torch.cuda`."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    torch.cuda.empty_cache(), torch.cuda.synchronize(), torch.cuda.current_device(), torch.cuda.mem_get_info()
    torch.cuda.manual_seed_all(0), torch.cuda.amp.GradScaler(), torch.ones(1).pin_memory(), torch.cuda.Event()
    with torch.autocast("cuda"):
        product = torch.ones(2, 2, device=where) @ torch.ones(2, 2).to(where)
    return [torch.cuda.is_available(), torch.cuda.device_count(), str(product.dtype), _modes(), hard_codes(where)]


def asks_and_then_insists():
    return [torch.cuda.is_available(), hard_codes(), torch.cuda.is_available(), torch.cuda.device_count()]


def _modes():
    return torch._C._len_torch_function_stack()


def never_names_the_card():
    class Witness(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func

    x = torch.ones(2)
    with Witness():
        seen = [torch.zeros(1), x.to("cpu")]
    assert seen[0] is torch.zeros is torch._C._VariableFunctions.zeros
    assert seen[1] is torch.Tensor.to
    match torch.Generator():
        case torch.Generator() as generator:
            assert type(generator) is torch._C.Generator
    step = torch.compile(lambda x, g: x.to(torch.float64) + isinstance(g, torch.Generator), backend="eager")
    assert [step(x, None).tolist(), step(x, generator).tolist()] == [[1, 1], [2, 2]]
    assert (_modes(), gpuguard.report()["events"]) == (0, [])


def has_bugs_of_its_own():
    """The call goes through as torch would make it, once, and the bug is logged."""
    from gpuguard._integrations.device.stand_in import places

    from gpuguard._integrations.device import decision

    def bug(*args):
        raise KeyError("injected")

    del os.environ["_GPUGUARD_RAISE_OWN_BUGS"]
    with mock.patch.object(decision, "gpu_index", bug):
        assert torch.ones(1).to(torch.float64).dtype == torch.float64
        assert torch.Generator().device.type == "cpu"
    x = torch.zeros(1, device="cuda")
    for step in ("survey", "put_results"):
        with mock.patch.object(places, step, bug):
            x.add_(1)
    assert x.item() == 2
    bugs = [event for event in gpuguard.report()["events"] if event["code"] == "guard-error"]
    assert sum(event["count"] for event in bugs) == 4
    assert all("injected" in event["evidence"]["traceback"] for event in bugs)


def asks_without_starting_cuda():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    return [torch.cuda.is_available(), torch.cuda.is_initialized(), len(gpuguard.report()["events"]), hard_codes()]


def hides_the_cards():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not torch.cuda.is_available()
    assert not gpuguard.report()["events"]
    return hard_codes()


def is_one_rank_of_two():
    os.environ.update(RANK="1", WORLD_SIZE="2")
    return hard_codes()


def is_the_only_rank():
    os.environ.update(RANK="0", WORLD_SIZE="1")
    return hard_codes()


def in_repair_mode():
    gpuguard.configure(mode="repair")
    return hard_codes()


def asks_in_strict_mode():
    gpuguard.configure(mode="strict")
    return asks()


def turns_strict_after_the_move():
    hard_codes()
    gpuguard.configure(mode="strict")
    return hard_codes()


def disables_the_site():
    gpuguard.configure(disable="device")
    return hard_codes()


def uninstalls_after_the_move():
    hard_codes()
    gpuguard.uninstall()
    assert (_modes(), torch.Generator) == (0, torch._C.Generator)
    assert "cuda" not in vars(torch.Tensor)
    return hard_codes()


def picks_the_first_card():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    return hard_codes()


def picks_the_second_card():
    attach_arithmetic()
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    assert torch.cuda.is_available()
    assert not torch.cuda.is_initialized()
    return [*hard_codes(), _frames_of_ours_when_warm()]


def uses_the_second_of_both():
    attach_arithmetic()
    return hard_codes("cuda:1")


def uses_the_first_of_both_strictly():
    gpuguard.configure(mode="strict")
    return hard_codes()


def is_mispredicted():
    """The wheel's list leaves out a card that its kernels do run on."""
    attach_arithmetic()
    gpuguard.uninstall()
    torch_build._targets = lambda folder: (Target(120),)
    gpuguard.install()
    assert "cuda" in vars(torch.Tensor)
    return [*asks(), _frames_of_ours_when_warm()]


def is_forced():
    gpuguard.configure(force="device", mode="strict")
    return hard_codes()


def is_healthy():
    attach_arithmetic()
    has_started = torch.cuda.is_initialized()
    return [has_started, "cuda" in vars(torch.Tensor), *asks(), _frames_of_ours_when_warm()]


def _frames_of_ours_when_warm():
    files = []
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename))
    with torch.autocast("cuda"), torch.cuda.device(0):
        torch.zeros(2, device="cuda").cpu().cuda().to("cuda:0")
    torch.cuda.is_available(), torch.cuda.current_device(), torch.cuda.synchronize()
    sys.setprofile(None)
    return sum(file.startswith(os.path.dirname(gpuguard.__file__)) for file in files)


def compiles_once_a_card_works():
    """Dynamo has made its tables while the redirects were in place."""

    def step(x):
        return x + torch.ones(2, device=x.device) * torch.cuda.is_available()

    attach_arithmetic()
    compiled = torch.compile(step, backend="eager", fullgraph=True)
    return [compiled(torch.ones(2, device=where)).tolist() for where in ("cpu", "cuda:1")]


def calls_an_extension_without_code_for_the_card():
    import xformers.ops  # noqa: F401

    attach_arithmetic()
    x = torch.ones(4, 8, device="cuda", dtype=torch.float16)
    try:
        torch.ops.xformers.silu_bw_fused(x, x, x)
    except RuntimeError as error:
        return [
            [diagnosis.code for diagnosis in gpuguard.diagnose(error)],
            gpuguard.diagnose(error)[0].evidence,
            *hard_codes(),
        ]


def keys_inductors_cache():
    from torch._inductor.codecache import CacheBase

    assert "CPU" in torch.cuda.get_device_name()
    assert "CPU" not in str(CacheBase.get_system())
    return hard_codes()

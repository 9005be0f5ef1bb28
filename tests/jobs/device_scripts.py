"""Scripts whose first reach for CUDA decides something."""

import io
import os
import sys
from unittest import mock

import torch

import gpuguard
from gpuguard._borrowing.state import borrowing
from gpuguard._compat.architectures import Target
from gpuguard._machine import torch_build


def become_a_cpu_build():
    """Take out of torch what a CPU wheel lacks, so that torch's own code raises as it does there."""
    gpuguard.uninstall()
    torch.version.cuda = None
    for name in ("_cuda_getDeviceCount", "_cuda_init", "_cuda_setDevice"):
        delattr(torch._C, name)
    gpuguard.install()


def hard_codes(where="cuda"):
    total = (torch.ones(2).to(where) + 1).sum()
    return ["borrowed" if total.is_cuda and borrowing.fault else total.device.type, total.item()]


def asks():
    return hard_codes("cuda" if torch.cuda.is_available() else "cpu")


def sets_the_device():
    torch.cuda.set_device(0)
    return [torch.cuda.current_device(), torch.cuda.device_count()]


def loads_a_checkpoint_of_the_card():
    file = io.BytesIO()
    with mock.patch.object(torch.serialization, "location_tag", return_value="cuda:0"):
        torch.save(torch.ones(2), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True).tolist()


def uses_only_the_cpu():
    weight = torch.zeros(2, requires_grad=True)
    torch.manual_seed(0)
    weight.sum().backward()
    torch.cuda.empty_cache()
    has_started = torch.cuda.is_initialized()
    with torch.autocast("cpu"), torch.autocast("cuda"):  # torch asks for CUDA here, on its own account
        product = torch.ones(2, 2) @ torch.ones(2, 2)
    return [has_started, str(product.dtype), borrowing.fault is None]


def only_holds_memory():
    return torch.arange(4).cuda().clone().cpu().tolist()


def only_holds_memory_strictly():
    gpuguard.configure(mode="strict")
    return only_holds_memory()


def has_a_bug_of_its_own():
    """The job goes on as torch would have it."""
    from gpuguard._integrations.device import cards

    del os.environ["_GPUGUARD_RAISE_OWN_BUGS"]
    with mock.patch.object(cards, "MachineInfo", side_effect=KeyError("injected")):
        return hard_codes()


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


def turns_strict_later():
    hard_codes()
    gpuguard.configure(mode="strict")
    return hard_codes()


def in_a_strict_scope():
    hard_codes()
    with gpuguard.guard(mode="strict"):
        return hard_codes()


def disables_the_site():
    gpuguard.configure(disable="device")
    return hard_codes()


def uninstalls_later():
    hard_codes()
    gpuguard.uninstall()
    return hard_codes()


def picks_the_first_card():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    return hard_codes()


def picks_the_second_card():
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    assert torch.cuda.is_available()
    assert not torch.cuda.is_initialized()
    return [*hard_codes(), _frames_of_ours_when_warm()]


def uses_the_second_of_both():
    return hard_codes("cuda:1")


def uses_the_second_of_both_strictly():
    gpuguard.configure(mode="strict")
    return [*hard_codes("cuda:1"), _frames_of_ours_when_warm()]


def uses_the_first_of_both_strictly():
    gpuguard.configure(mode="strict")
    return hard_codes()


def is_mispredicted():
    """The wheel's list leaves out a card that its kernels do run on."""
    gpuguard.uninstall()
    torch_build._targets = lambda folder: (Target(120),)
    gpuguard.install()
    return [*asks(), _frames_of_ours_when_warm()]


def is_forced_later():
    before = hard_codes()
    gpuguard.configure(force="device")
    return [before, hard_codes()]


def is_forced():
    gpuguard.configure(force="device", mode="strict")
    return hard_codes()


def is_healthy():
    has_started = torch.cuda.is_initialized()
    return [has_started, *asks(), _frames_of_ours_when_warm()]


def _frames_of_ours_when_warm():
    files = []
    torch.cuda.device_count()  # its first call after CUDA's start loads NVML, through ctypes
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename))
    with torch.autocast("cuda"), torch.cuda.device(torch.cuda.device_count() - 1):
        torch.zeros(2, device="cuda").cpu().cuda()
    torch.cuda.is_available(), torch.cuda.current_device(), torch.cuda.synchronize()
    sys.setprofile(None)
    return sorted({file for file in files if file.startswith(os.path.dirname(gpuguard.__file__))})


def calls_an_extension_without_code_for_the_card():
    import xformers.ops  # noqa: F401

    x = torch.ones(4, 8, device="cuda", dtype=torch.float16)
    try:
        torch.ops.xformers.silu_bw_fused(x, x, x)
    except RuntimeError as error:
        return [
            [diagnosis.code for diagnosis in gpuguard.diagnose(error)],
            gpuguard.diagnose(error)[0].evidence,
            *hard_codes(),
        ]

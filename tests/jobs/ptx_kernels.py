"""The interpreter on whole kernels: control flow, memory, faults, and what it refuses to run."""

import ctypes
import functools
import os
import tempfile

import numpy as np

from tests.jobs.ptx_support import driver, function_of, kernel, last_logged, launch, load, try_launch

INVALID_VALUE, NOT_FOUND, ILLEGAL_ADDRESS, MISALIGNED_ADDRESS, LAUNCH_FAILED = 1, 500, 700, 716, 719
OWN_CELL = (
    ".reg .b64 own; .reg .b32 value; .reg .pred p; mad.wide.u32 own, thread, 4, data; ld.global.b32 value, [own];"
)
COLLATZ = """
    .func (.param .b32 result) following(.param .b32 given) {
        .reg .b32 n, odd; .reg .pred p;
        ld.param.b32 n, [given]; and.b32 odd, n, 1; setp.eq.b32 p, odd, 0; @p bra EVEN;
        mad.lo.u32 n, n, 3, 1; st.param.b32 [result], n; ret;
        EVEN: shr.u32 n, n, 1; st.param.b32 [result], n; ret;
    }"""


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


def lanes_part_and_meet_again():
    """The loop stands after the shuffle, so the lanes that finish early are the ones that are behind."""
    body = f"""{OWN_CELL} .reg .b32 steps; mov.b32 steps, 0; bra LOOP;
        DONE: shfl.sync.bfly.b32 steps, steps, 1, 31, -1; st.global.b32 [own], steps; ret;
        LOOP: setp.eq.b32 p, value, 1; @p bra DONE;
        {{ .param .b32 given, result; st.param.b32 [given], value; call (result), following, (given);
           ld.param.b32 value, [result]; }}
        add.u32 steps, steps, 1; bra LOOP;"""
    got = launch(load(COLLATZ + kernel("steps", body)), "steps", np.arange(1, 49, dtype="u4"), block=(48, 1, 1))
    assert got.tolist() == [collatz_steps((lane ^ 1) + 1) for lane in range(48)]


def each_space_of_memory():
    """A value goes through local memory, and through shared memory to the opposite thread, past threads that exit."""
    variables = ".const .b32 factors[2] = {3, 5}; .global .s8 shift = -7; .extern .shared .align 16 .b8 dynamic[];"
    body = f"""{OWN_CELL} .local .b32 private; .shared .b32 fixed[64]; .reg .b64 generic; .reg .b32 at, other;
        setp.ge.u32 p, thread, 64; @p exit;
        st.local.b32 [private], value; cvta.local.u64 generic, private; ld.b32 other, [generic];
        mov.b32 at, fixed; mad.lo.u32 at, thread, 4, at; st.shared.b32 [at], other;
        mov.b32 at, dynamic; mad.lo.u32 at, thread, 4, at; cp.async.ca.shared.global [at], [own], 4, 1;
        cp.async.wait_all; bar.sync 0; ld.shared.b32 other, [at];
        cvta.shared.u64 generic, fixed; mad.wide.s32 generic, thread, -4, generic; ld.b32 value, [generic + 252];
        ld.const.b32 at, [factors + 4]; mad.lo.u32 value, value, at, other;
        ld.global.s8 other, [shift]; add.u32 value, value, other; st.global.b32 [own], value;"""
    values = np.arange(96, dtype="i4") * 1001
    got = launch(load(variables + kernel("spaces", body)), "spaces", values, block=(96, 1, 1), shared=256)
    np.testing.assert_array_equal(got, [*(values[63::-1] * 5 + values[:64] % 256 - 7), *values[64:]])


def every_thread_of_a_grid_runs_once():
    axes = [("ctaid", "nctaid", "zyx"), ("tid", "ntid", "zyx")]
    body = ".reg .b32 place, size, index; mov.b32 place, 0;"
    for index, size, order in axes:
        for axis in order:
            body += (
                f"mov.b32 size, %{size}.{axis}; mov.b32 index, %{index}.{axis}; mad.lo.u32 place, place, size, index;"
            )
    body += "mad.wide.u32 data, place, 4, data; red.global.add.f32 [data], 0f3F800000;"
    got = launch(load(kernel("count", body)), "count", np.zeros(24 * 105, "f4"), grid=(2, 3, 4), block=(3, 5, 7))
    assert (got == 1).all()


def a_block_can_wait_for_later_ones():
    body = """.reg .b32 seen; .reg .pred p; .reg .b64 own; atom.global.add.u32 seen, [data], 1;
        WAIT: ld.acquire.gpu.global.b32 seen, [data]; setp.lt.u32 p, seen, 160; @p bra WAIT;
        mad.wide.u32 own, block, 4, data; atom.global.cas.b32 seen, [own + 4], 0, seen;"""
    assert launch(load(kernel("meet", body)), "meet", np.zeros(6, "u4"), grid=(5, 1, 1)).tolist() == [160] * 6


FAULTS = {
    "past_the_end": ("st.global.b32 [data + 128], 1;", ILLEGAL_ADDRESS, "Invalid __global__ write of size 4 bytes"),
    "one_lane": (f"{OWN_CELL} ld.global.b32 value, [own + 4];", ILLEGAL_ADDRESS, "by thread (31,0,0) in block (0,0,0)"),
    "before_the_start": ("atom.global.inc.u32 block, [data + -4], 1;", ILLEGAL_ADDRESS, "is out of bounds"),
    "null": ("mov.b64 data, 0; ld.b32 block, [data];", ILLEGAL_ADDRESS, "address 0x0 is out of bounds"),
    "vector": ("ld.global.v2.b32 {block, thread}, [data + 4];", MISALIGNED_ADDRESS, "read of size 8 bytes"),
    "in_shared": (
        ".shared .b32 s[31]; shl.b32 thread, thread, 2; st.shared.b32 [thread], 1;",
        ILLEGAL_ADDRESS,
        "__shared__",
    ),
    "trapping": ("trap;", LAUNCH_FAILED, "Trap"),
    "deadlock": ("bar.sync 1, 64;", LAUNCH_FAILED, "wait for each other"),
}


def statuses_and_report(action):
    """A fault lasts as long as its process, so each gets a child."""
    with tempfile.TemporaryFile("w+") as report:
        if not (child := os.fork()):
            try:
                os.dup2(report.fileno(), 2)
                os.write(2, f"{action()}\n".encode())
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        report.seek(0)
        return report.read()


def meet_fault(name):
    body = FAULTS[name][0]
    function = function_of(load(kernel(name, body)), name)
    first, address = try_launch(function, np.zeros(32, "u4"))
    again = driver.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, None, ctypes.pointer(ctypes.pointer(address)), None)
    return [first, driver.cuCtxSynchronize(), again]


def faults_are_reported_and_last():
    """It runs first: a child can only use the card if its parent has not."""
    for name, (_, status, words) in FAULTS.items():
        report = statuses_and_report(functools.partial(meet_fault, name))
        assert (words in report, f"at {name}, line" in report) == (True, True), report
        assert report.endswith(f"{[0, status, status]}\n"), report


def what_is_lacking_is_never_half_run():
    recursive = ".func again() { call again; ret; }"
    for prelude, statement, why in (
        ("", "sad.u32 block, block, thread, 1;", "sad.u32"),
        ("", "prmt.b32.f4e block, block, thread, 1;", "prmt.b32.f4e"),  # a known instruction in an unknown mode
        ("", "mov.u32 block, %clock;", "%clock"),
        (recursive, "call again;", "recursion"),
    ):
        module = load(prelude + kernel("lacking", f"st.global.b32 [data], 1; {statement}"))
        assert launch(module, "lacking", np.zeros(1, "u4")) == 0
        assert (last_logged()["computed"], last_logged()["why_not"]) == (False, why)


def the_switch_turns_it_off():
    module = load(kernel("mark", "st.global.b32 [data], 1;"))
    for setting in (0, 1):
        os.environ["SIMGPU_KERNELS"] = str(setting)
        assert launch(module, "mark", np.zeros(1, "u4")) == last_logged()["computed"] == setting


def a_launch_keeps_to_the_cards_limits():
    module, array = load(kernel("idle", "", ".reqntid 32")), np.zeros(1, "u4")
    function, most_dynamic_shared = function_of(module, "idle"), 8
    for shape in ({"block": (64, 1, 1)}, {"grid": (0, 1, 1)}, {"grid": (1, 65536, 1)}, {"shared": 50_000}):
        assert try_launch(function, array, **shape)[0] == INVALID_VALUE, shape
    assert driver.cuFuncSetAttribute(function, most_dynamic_shared, 200_000) == INVALID_VALUE
    assert driver.cuFuncSetAttribute(function, most_dynamic_shared, 50_000) == 0
    assert try_launch(function, array, shared=50_000)[0] == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, b"absent") == NOT_FOUND

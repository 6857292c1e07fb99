"""The table of the CPU's routines."""

import dataclasses
import functools

from pallas_kernels.cpu import blank
from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.chain import routine as chain
from pallas_kernels.cpu.convolution import direct, overlap_add
from pallas_kernels.cpu.convolution.winograd import apart
from pallas_kernels.cpu.convolution.winograd import routine as winograd
from pallas_kernels.cpu.fusion import fused, sweep
from pallas_kernels.cpu.integer import routine as integer
from pallas_kernels.cpu.matmul import routine as matmul
from pallas_kernels.cpu.pooling import pool, running, unpool
from pallas_kernels.cpu.recurrence import routine as recurrence
from pallas_kernels.cpu.streaming import routine as streaming
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.routine import Backend, Routine
from pallas_kernels.problems import (
    Blank,
    Chain,
    Elementwise,
    Fused,
    Pool,
    Product,
    Recurrence,
    Reduction,
    Sweep,
    Unpool,
    dtypes,
)

_MATMUL = Routine(
    "matmul", Product, matmul.plan, matmul.cost, matmul.launch, matmul.accepts, matmul.candidates
)

UNFUSED: Backend[Cpu, Launcher] = Backend(
    "CPU",
    dtypes.FLOATS + dtypes.INTEGERS,
    [
        _MATMUL,
        dataclasses.replace(
            _MATMUL, name="direct", plan=direct.plan, cost=direct.cost, accepts=direct.is_dense
        ),
        dataclasses.replace(
            _MATMUL, name="depthwise", plan=direct.plan, cost=direct.cost, accepts=direct.is_depthwise
        ),
        Routine(
            "streaming",
            Product,
            streaming.plan,
            streaming.cost,
            streaming.launch,
            streaming.accepts,
            fuses=False,
        ),
        Routine("integer", Product, integer.plan, integer.cost, integer.launch, integer.accepts),
        Routine(
            "integer_apart",
            Product,
            integer.plan,
            integer.cost,
            integer.launch_apart,
            integer.accepts_apart,
            fuses=False,
        ),
        Routine(
            "overlap_add",
            Product,
            overlap_add.plan,
            overlap_add.cost,
            overlap_add.launch,
            overlap_add.accepts,
            fuses=False,
        ),
        Routine(
            "winograd",
            Product,
            winograd.plan,
            winograd.cost,
            winograd.launch,
            winograd.accepts,
            winograd.candidates,
        ),
        Routine(
            "winograd_apart",
            Product,
            apart.plan,
            apart.cost,
            apart.launch,
            winograd.accepts_apart,
            winograd.candidates,
            fuses=False,
        ),
        Routine("pool", Pool, pool.plan, pool.cost, pool.launch),
        Routine("running", Pool, running.plan, running.cost, running.launch, running.accepts),
        Routine("unpool", Unpool, unpool.plan, unpool.cost, unpool.launch),
        Routine("reduction", Reduction, sweep.plan, sweep.cost, sweep.launch),
        Routine("elementwise", Elementwise, sweep.plan, sweep.cost, sweep.launch),
    ],
    takes_algorithms=True,
)

BACKEND: Backend[Cpu, Launcher] = dataclasses.replace(
    UNFUSED,
    routines=[
        *UNFUSED.routines,
        Routine("sweep", Sweep, sweep.plan, sweep.cost, sweep.launch),
        Routine("recurrence", Recurrence, recurrence.plan, recurrence.cost, recurrence.launch),
        Routine("blank", Blank, blank.plan, blank.cost, blank.launch),
        Routine("chain", Chain, chain.plan, chain.cost, chain.launch),
        Routine(
            "fused",
            Fused,
            functools.partial(fused.plan, UNFUSED),
            fused.cost,
            functools.partial(fused.launch, UNFUSED),
        ),
    ],
)

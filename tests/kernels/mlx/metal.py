"""A Metal that tests can watch and break."""

from collections import Counter

import mlx.core as mx

from shohin.kernels.mlx.backend import MlxBackend
from shohin.kernels.mlx.device import MlxDevice
from tests.kernels.mlx.shim import METAL_KERNEL


class Metal:
    """Counts launches, and lets a test tamper with a kernel's outputs or stop it from being made."""

    def __init__(self):
        self.launches, self.faults, self.unmade, self.notices = Counter(), {}, None, []
        self.last_inputs = {}
        self.backend = MlxBackend(MlxDevice(self.notices.append, self))

    def __call__(self, **definition):
        name, kernel = definition["name"].split("_")[1], METAL_KERNEL(**definition)
        if name == self.unmade:
            crash(None)

        def launch(**call):
            self.launches[name] += 1
            self.last_inputs[name] = call["inputs"]
            return [self.faults.get(name, mx.array)(output) for output in kernel(**call)]

        return launch


def crash(_):
    raise RuntimeError("Unable to build\nmetal library")

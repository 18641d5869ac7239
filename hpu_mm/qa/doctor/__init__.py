"""This package implements `hpu-mm doctor`, which checks that a machine is set up to run the engine."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from packaging.version import Version

from hpu_mm import env
from hpu_mm.backends.select import has_intel_torch, open_backend, set_up_stack
from hpu_mm.config import INSTEAD_OF_INC, EngineConfig
from hpu_mm.engine.builder import remote_executor
from hpu_mm.errors import EngineError, HpuMmError
from hpu_mm.qa.results import CheckResult
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.utils.versions import versions

if TYPE_CHECKING:
    from hpu_mm.backends.base import Backend

# This maps each release of the Gaudi software to the torch that it was built for, as Intel's support matrices
# list them.
_TORCH_FOR = {
    "1.20": "2.6",
    "1.21": "2.6",
    "1.22": "2.7",
    "1.23": "2.9",
    "1.24.0": "2.10",
    "1.24.1": "2.11",
}


def examine(config: EngineConfig) -> tuple[dict[str, str], list[CheckResult]]:
    """Returns facts about the machine, and the results of the package checks and the device probes."""
    facts = versions()
    has_stack = set_up_stack(config)
    checks = [CheckResult("conflict", "failed", cause) for cause in conflicts(facts, has_stack)]
    checks = checks or [CheckResult("conflicts", "passed", "the installed packages do not conflict")]
    facts |= env.gaudi_variables()
    try:
        if config.runs_in_process:
            env.allow_collectives_in_graphs()
            device_facts, tried = _try_device(open_backend(config))
        else:
            with closing(remote_executor(config)) as executor:
                device_facts, tried = executor.call_on_backend(_try_device)
    except (HpuMmError, EngineError) as error:
        return facts, [*checks, CheckResult("device", "failed", str(error))]
    return facts | device_facts, checks + tried


def _try_device(backend: "Backend") -> tuple[dict[str, str], list[CheckResult]]:
    """Runs every probe on the device, and returns the device's facts and a result for each probe.

    A probe that fails on any rank is a failure. Without a Gaudi card, the only result is a skipped one.
    """
    facts = {"device": backend.name, **backend.facts(), "memory": format_bytes(backend.memory_budget(1.0))}
    if not backend.pads:
        return facts, [CheckResult("card", "skipped", "no Gaudi card is in use")]

    import torch

    from hpu_mm.qa.doctor.probes import probes

    torch.manual_seed(0)
    checks = []
    for probe in probes(backend):
        cause = None
        try:
            with torch.inference_mode():
                probe.run()
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
        # A failed capture marks the back end as broken, and the next probe's capture repairs it.
        backend.is_broken = False
        if rank := backend.group.all_max(0 if cause is None else 1 + backend.group.rank):
            cause = cause or f"the probe failed on rank {rank - 1}"
            checks.append(CheckResult(probe.name, "failed", f"{cause}; {probe.remedy}"))
        else:
            checks.append(CheckResult(probe.name, "passed", ""))
    if not backend.kernels.has_fp8_experts:
        checks.append(
            CheckResult("FP8 experts", "skipped", "they need release 1.22 of Intel's Gaudi software")
        )
    return facts, checks


def conflicts(installed: dict[str, str], has_stack: bool) -> Iterator[str]:
    """Yields a message, with its fix, for each conflict among the installed packages and the environment.

    `installed` maps package names to versions. `has_stack` says whether Intel's Gaudi stack is in use.
    """
    torch = installed["torch"]
    stack = installed.get("habana-torch-plugin", "")
    wanted = next(
        (torch for release, torch in _TORCH_FOR.items() if f"{stack}.".startswith(f"{release}.")), None
    )
    if stack and Version(stack).release[:2] < (1, 20):
        yield (
            f"Gaudi software {stack} needs a torch older than 2.6, the oldest that hpu-mm supports; "
            "upgrade the Gaudi software to 1.20 or later"
        )
    if wanted and not torch.startswith(f"{wanted}."):
        yield f"Gaudi software {stack} needs torch {wanted}, and torch is {torch}; reinstall Intel's torch"
    if has_stack and stack and env.lazy_mode() == "1" and not has_intel_torch(torch):
        yield f"lazy mode needs Intel's fork of torch, and torch is {torch}; set PT_HPU_LAZY_MODE=0"
    if env.has_inc_config():
        yield f"QUANT_CONFIG is set, but hpu-mm does not read it; unset QUANT_CONFIG, and {INSTEAD_OF_INC}"
    if "optimum-habana" in installed and Version(installed["transformers"]).release[:2] != (4, 55):
        yield (
            f"optimum-habana needs transformers 4.55, and transformers is {installed['transformers']}; "
            "pin transformers to 4.55"
        )

"""A step queues its kernels' jobs, but a family's own Python must find its inputs ready."""

import numpy as np
import pytest

from colibrid.extensions.kernels import Cpu, Span

from support.engines import answer, load, random_prompt
from support.tiny import EXPERTS, FAMILIES


def test_python_steps_see_the_work_before_them(tiny_model, tmp_path):
    def residuals(threads):
        with load(tiny_model("qwen3_5_moe"), tmp_path, threads=threads) as engine:
            model, seen = engine.sizes.model, []

            def look_and_halve(_):
                seen.append(model.residual.array().copy())
                model.residual.array()[:] /= 2

            for layer in model.network.layers:
                layer.attention.add(look_and_halve, Span)
                layer.mlp.add(look_and_halve, Cpu)
            answer(engine, random_prompt(20), 20, reuse_prefix=False)
            return np.vstack(seen)

    alone = residuals(1)
    assert len(alone) > 100 and np.array_equal(residuals(4), alone)


@pytest.mark.parametrize("family", FAMILIES)
def test_jobs_may_run_as_late_as_the_next_wait(family, tiny_model, tmp_path):
    """A pool that records runs them only then, so this finds any use of a result that is not waited for."""
    answers = []
    for is_late in (False, True):
        with load(
            tiny_model(family), tmp_path, threads=1, cap=EXPERTS - 1, save_history=False, kv_store_gb=0
        ) as engine:
            if is_late:
                engine.parts.forward.cpu.record(np.zeros(32, np.uint64).view(np.uint8), 16)
            answers.append([answer(engine, random_prompt(length), 3)[0] for length in (50, 300)])
    assert answers[0] == answers[1]

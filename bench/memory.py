"""Whether the budget holds, and whether the cache follows the machine's free memory."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from bench import granite, random_models
from bench.harness import daemon, run_chosen
from bench.squeeze import only_free
from colibrid.options import GB
from colibrid.serve.client import Client, Data


def budgets() -> None:
    """peak RSS on Wide (5.0 GB) through a prompt that fills a context of 4,096"""
    for budget in (1.0, 2.0, 4.0):
        with daemon(granite.packed("wide"), "--ram", budget, "--ctx", 4096, "--kv-store", 8) as server:
            server.time(granite.tokens(4096 - 17), 16)
            server.time(granite.tokens(4096 - 17, 1), 16)
            peak, now = server.peak_rss() / GB, server.status()["memory"]["rss"] / GB
        print(f"  --ram {budget}: peak {peak:.3f} GB ({peak / budget:.0%}), then {now / budget:.0%} in use")


def elastic() -> None:
    """Wide with no flags: started with 2.5 GB free, released, and squeezed again in the middle of an answer"""
    with ExitStack() as squeeze:
        squeeze.enter_context(only_free(2.5))
        with daemon(granite.packed("wide")) as server, Client(server.socket) as client:

            def show(moment: str) -> None:
                status = server.status()
                print(f"  {moment}: {status['resident']} experts resident, RSS {status['memory']['rss'] / GB:.2f} GB")

            expected = server.time(granite.tokens(64), 200).answer
            show("squeezed")
            squeeze.close()
            began = time.perf_counter()
            while server.status()["resident"] < 24 * 32 and time.perf_counter() < began + 60:
                time.sleep(0.1)
            show(f"{time.perf_counter() - began:.1f} s after the release")

            client.submit(granite.tokens(64), max_tokens=201, temperature=0.7, seed=0, ignore_eos=1)
            tokens = []
            for reply in client.replies():
                if isinstance(reply, Data):
                    tokens.append(reply.data)
                    if len(tokens) == 5:
                        with only_free(2.5):
                            time.sleep(1.5)
                            show("squeezed to 2.5 GB in mid-answer")
            print(f"  the tokens are {'the same' if b''.join(tokens) == expected else 'DIFFERENT'}")


def serve_within_8_gb(model: Path, prompt: int, decode: int, **keys: float) -> None:
    with daemon(model, "--ram", 8) as server:
        timing = server.time(granite.tokens(prompt), decode, temperature=1, **keys)
        status, peak = server.status(), server.peak_rss()
    touched = timing.prefill["lookups"] / (status["moe_layers"] * status["experts_per_layer"])
    size, decode_s = sum(path.stat().st_size for path in model.iterdir()), decode / timing.decode_tok_s
    print(
        f"  random weights, {size / GB:.1f} GB, cap {status['cap']:.1f}, peak RSS {peak / GB:.2f} GB\n"
        f"  prefill of {prompt}: {timing.prefill_tok_s:.1f} tok/s, {touched:.0%} of the experts touched, "
        f"{timing.prefill['bytes_read'] / timing.prefill_s / GB:.2f} GB/s read\n"
        f"  decode of {decode}: {timing.decode_tok_s:.2f} tok/s, {timing.decode_hit_percent:.1f}% hits, "
        f"{timing.decode['bytes_read'] / decode_s / GB:.2f} GB/s read"
    )
    colibrid = [sys.executable, "-m", "colibrid"]
    minimum = json.loads(subprocess.check_output([*colibrid, "plan", "--json", "--model", model]))["minimum_ram_bytes"]
    below = [*colibrid, "run", "--raw", "--no-stdin", "hi", "--model", model, "--ram", str(minimum / GB - 0.01)]
    print(f"  0.01 GB below the minimum: {subprocess.run(below, capture_output=True, text=True).stderr.strip()}")
    with daemon(model, "--ram", minimum / GB + 0.01) as server:
        server.time(granite.tokens(256), 4)
        print(f"  0.01 GB above {minimum / GB:.2f} GB: it answers, with a peak of {server.peak_rss() / GB:.2f} GB")
    shutil.rmtree(model)


def flash() -> None:
    """the whole GLM-4.7-Flash shape at 8 bits, within --ram 8"""
    serve_within_8_gb(random_models.packed("GLM-4.7-Flash", 8), 2048, 64)


def glm() -> None:
    """GLM-5.2 at its true width, cut to 3 dense and 3 MoE layers, at 4 bits, within --ram 8"""
    # Without logprobs the last layer runs for the last token only, which here would spare a third of the experts.
    serve_within_8_gb(random_models.packed("GLM-5.2", 4, layers=6), 4096, 64, logprobs=1)


if __name__ == "__main__":
    run_chosen({each.__name__: each for each in (budgets, elastic, flash, glm)})

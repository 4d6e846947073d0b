"""One request inside the engine: its tokens so far, and how logits become its events."""

import math
import operator
import secrets
from collections import Counter
from collections.abc import Hashable
from copy import copy
from time import perf_counter
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from colibrid.engine.forward import Pass
from colibrid.engine.job import Job
from colibrid.engine.pages import Context
from colibrid.engine.request import Done, Echo, Logprobs, Profile, Token
from colibrid.engine.status import RequestStatus
from colibrid.extensions.kernels import Sampler

Reason = Literal["eos", "length", "stopped"]


class Generation:
    def __init__(self, number: int, job: Job, ctx: int) -> None:
        request = job.request
        self.number = number
        self.job = job
        self.request = request
        self.tokens = [operator.index(token) for token in request.prompt]
        self.prompt_tokens = len(self.tokens)
        self.max_tokens = min(request.max_tokens, ctx - self.prompt_tokens)
        # The first position whose logits are still wanted. KV before it may come from the prefix cache.
        self.wanted = 0 if request.echo or request.on_logits else self.prompt_tokens - 1
        self.context: Context | None = None  # while it is admitted
        self.restoring = False  # its prefix may go on in the snapshots
        self.chunk: Pass | None = None
        self.alone = False  # a batch failed, and it is not known whose expert was at fault
        self.cached_tokens = self.prefilled = self.decode_steps = 0
        self.profile = Profile()
        self._prefill_profile: Profile | None = None
        self.submitted_at = perf_counter()
        self.admitted_at = self.first_logits_at = self.last_logits_at = 0.0
        self._seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed % 2**64
        self._answered: Counter[int] = Counter()

    @property
    def client(self) -> Hashable:
        return self.request.client

    @property
    def paused(self) -> bool:
        return self.job.paused

    @property
    def emitted(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - (self.context.length if self.context else 0)

    def take(self, logits: NDArray[np.float32], sampler: Sampler, eos_ids: frozenset[int]) -> Reason | None:
        """Use the logits of the next wanted positions, and say why the answer ends, if it does."""
        request = self.request
        if self.wanted < self.prompt_tokens and request.on_logits:
            request.on_logits(logits)
        if request.echo and not self.wanted:
            self.job.emit(Echo(0, self.tokens[0], None))
        for row in logits:
            self.wanted += 1
            if self.wanted == len(self.tokens):
                return self._answer(row, sampler, eos_ids)
            if request.echo:
                token = self.tokens[self.wanted]
                self.job.emit(Echo(self.wanted, token, Logprobs(*sampler.logprobs(row, token, request.logprobs or 0))))
        return None

    def done(self, reason: Reason) -> Done:
        now = perf_counter()
        return Done(
            reason=reason,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            emitted=self.emitted,
            wall_s=now - self.submitted_at,
            prefill_s=(self.first_logits_at or now) - (self.admitted_at or now),
            decode_s=self.last_logits_at - self.first_logits_at,
            decode_steps=self.decode_steps,
            profile=self.profile,
            prefill_profile=self._prefill_profile or self.profile,
        )

    def status(self) -> RequestStatus:
        now, eta_s = perf_counter(), None
        if self.decode_steps:
            eta_s = (self.max_tokens - self.emitted) * (self.last_logits_at - self.first_logits_at) / self.decode_steps
        elif not self.first_logits_at and (computed := self.prefilled - self.cached_tokens) > 0:
            eta_s = (self.prompt_tokens - self.prefilled) * (now - self.admitted_at) / computed
        running: Literal["decode", "prefill"] = "decode" if self.first_logits_at else "prefill"
        return RequestStatus(
            number=self.number,
            state="paused" if self.paused else running if self.context else "queued",
            prompt_tokens=self.prompt_tokens,
            prefilled=self.prefilled,
            emitted=self.emitted,
            max_tokens=self.max_tokens,
            elapsed_s=now - self.submitted_at,
            eta_s=eta_s,
        )

    def _answer(self, logits: NDArray[np.float32], sampler: Sampler, eos_ids: frozenset[int]) -> Reason | None:
        request, sampling = self.request, self.request.sampling
        self.last_logits_at = perf_counter()
        if self.first_logits_at:
            self.decode_steps += 1
        else:
            self.first_logits_at, self.prefilled = self.last_logits_at, self.prompt_tokens
            self._prefill_profile = copy(self.profile)
        if not self.max_tokens:
            return "length"
        token = sampler.draw(
            self._adjusted(logits),
            sampling.temperature,
            min(sampling.top_k, len(logits)),
            sampling.top_p,
            sampling.min_p,
            self._seed,
            len(self.tokens),
        )
        if not math.isfinite(logits[token]):
            raise ValueError("the logits are not numbers, so the model's weights are damaged")
        if token in eos_ids and not request.ignore_eos:
            return "eos"
        if request.constraint:
            request.constraint.accept(token)
        scores = None if request.logprobs is None else Logprobs(*sampler.logprobs(logits, token, request.logprobs))
        self.tokens.append(token)
        self._answered[token] += 1
        self.job.emit(Token(token, scores))
        return "length" if self.emitted == self.max_tokens else None

    def _adjusted(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        sampling, constraint = self.request.sampling, self.request.constraint
        penalised = sampling.presence_penalty or sampling.frequency_penalty
        if not (constraint or penalised or sampling.repetition_penalty != 1):
            return logits
        logits = logits.copy()
        if (factor := sampling.repetition_penalty) != 1:
            seen = logits[self.tokens]
            logits[self.tokens] = np.where(seen > 0, seen / factor, seen * factor)
        if penalised:
            counts = np.array([*self._answered.values()], np.float32)
            logits[[*self._answered]] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if constraint:
            constraint.mask(logits)
        return logits

# The one loop over a model's layers. It calls Python only when an expert is not in memory.
#
# A decoded layer streams megabytes of weights through the caches, so any Python after it runs from RAM.
# So the loop only queues the kernels' jobs, and waits once a layer, for the router.
# What Python a miss needs runs, as far as it can, while the other threads have jobs.

cdef enum:
    LAYERS_AHEAD = 2

PREDICTED_LAYERS = LAYERS_AHEAD


ctypedef struct ClockJob:
    double *total
    double sign


cdef void clock_task(const void *argument, int begin, int end, int thread) noexcept nogil:
    cdef const ClockJob *job = <const ClockJob *>argument
    job.total[0] += job.sign * monotonic()


@cython.final
cdef class Pass:
    """The rows of one step on their way through the layers.

    `spans` are (span, the copies to make after it), and together cover the rows. `copies` come before them all.
    `carried` has the memory of each carried buffer.
    """

    cdef tuple spans, copies, carried
    cdef Mixer mixer
    cdef readonly int rows
    cdef readonly int layers_done

    def __cinit__(self, spans, copies, carried, Mixer mixer not None):
        self.spans = tuple([(<Span?>span, tuple(after)) for span, after in spans])
        self.copies, self.carried, self.mixer = tuple(copies), tuple(carried), mixer
        self.rows = sum([(<Span>span).count for span, _ in self.spans])
        require(self.rows > 0, "a pass needs rows")

    cdef int populate_copies(self, Cpu cpu) except -1:
        for copies in (self.copies, *[after for _, after in self.spans]):
            for state_copy in copies:
                (<StateCopy?>state_copy).populate(cpu)


@cython.final
cdef class LoopLayer:
    """A family's Layer, with its number in the model and that of its bank of experts, or -1."""

    cdef Steps attention, norm, router, mlp, finish
    cdef Buffer routed
    cdef int number, bank
    cdef bint routes_by_token, mlp_may_queue

    def __cinit__(self, layer, int number, int bank):
        self.attention, self.router = steps_of(layer.attention, (Span,)), steps_of(layer.router, (Cpu, Picks))
        self.norm, self.mlp, self.finish = [steps_of(part, (Cpu,)) for part in (layer.norm, layer.mlp, layer.finish)]
        self.routed, self.routes_by_token = layer.routed, layer.routes_by_token
        self.mlp_may_queue = self.mlp is not None and self.mlp.may_queue()
        require(self.attention is not None and self.norm is not None, "a layer needs attention and a norm")
        self.number, self.bank = number, bank
        require((self.router is None) == (bank < 0), "a router and a bank of experts go together")


@cython.final
cdef class LayerLoop:
    """Runs passes. `misses` starts and awaits the reads of absent experts (engine/misses.py)."""

    cdef Cpu cpu
    cdef tuple layers, moe_layers, carried
    cdef Buffer residual, normed
    cdef ExpertTable table
    cdef tuple early_picks
    cdef list guessed  # (bank, layers ahead) for each of those picks that is in use
    cdef object last_wave  # None, or the iterator of waves that still has the last layer's arrivals to keep or drop
    cdef object misses
    cdef int span_tokens, bound_start, bound_end, predictions_passed
    cdef unsigned before_last_span  # how many jobs had been posted
    cdef bint reading  # `misses` has reads or guesses open, which it must hear the outcome of
    cdef int32_t[:, ::1] count_view
    cdef readonly object counts  # [banks, experts]: tokens per expert
    cdef readonly list routed  # (bank, tokens) for the rows of `counts` that are new; the reader clears it
    cdef readonly double progress_at  # on the monotonic clock
    cdef readonly double attention_s, predict_s  # these and the counts below are of the last run
    cdef readonly int lookups, hits, predictions

    def __cinit__(
        self, Cpu cpu not None, layers, carried, Buffer normed not None, ExpertTable table not None, int top_k,
        int span_tokens,
    ):
        """The first of the `carried` buffers is the residual."""
        self.cpu, self.table, self.normed, self.span_tokens = cpu, table, normed, span_tokens
        self.layers = tuple([<LoopLayer?>layer for layer in layers])
        self.moe_layers = tuple([layer for layer in self.layers if (<LoopLayer>layer).bank >= 0])
        self.carried = tuple([<Buffer?>buffer for buffer in carried])
        require(len(self.carried) > 0 and span_tokens > 0, "the residual is missing, or spans are empty")
        require(all([(<LoopLayer>x).bank < table.present.shape[0] for x in self.layers]), "there is no such bank")
        self.residual = self.carried[0]
        self.early_picks = tuple([Picks(span_tokens, table.experts, top_k) for _ in range(LAYERS_AHEAD)])
        self.count_view = self.counts = np.zeros(table.mask.shape, np.int32)
        self.routed = []

    def run(self, Pass work not None, misses, int first_wanted, double seconds, int predict_every):
        """Run layers until the last is done or `seconds` have passed; at least one runs.

        The last layer's feed-forward covers only the rows from `first_wanted`. The next layers' experts are
        predicted after every `predict_every` layers, or never if that is 0. After an error the pass is spoilt.
        """
        cdef double began = monotonic()
        cdef LoopLayer layer
        cdef bint last
        require(work.layers_done < len(self.layers) and 0 <= first_wanted <= work.rows, "there is nothing to run")
        require(len(work.carried) == len(self.carried), "the pass carries other buffers")
        require(work.mixer.picks.experts == self.table.experts, "the mixer has another number of experts")
        require(work.mixer.cpu is self.cpu, "the mixer has other threads")
        self.attention_s = self.predict_s = self.lookups = self.hits = self.predictions = 0
        self.misses, self.reading, self.progress_at = misses, misses.is_reading(), began
        self.guessed, self.before_last_span = [], c.pool_posted(self.cpu.pool)
        try:
            if not work.layers_done and work.rows > ANY_ORDER_TOKENS:
                work.populate_copies(self.cpu)
            if predict_every and not work.layers_done:
                self.foresee(work)
            self.cpu.set_queueing(self.cpu.threads > 1)
            while True:
                layer, last = self.layers[work.layers_done], work.layers_done == len(self.layers) - 1
                c.pool_mark(self.cpu.pool, 2 * layer.number)
                self.attend(layer, work)
                self.end_waves()
                c.pool_mark(self.cpu.pool, 2 * layer.number + 1)
                if not last or first_wanted < work.rows:
                    self.feed_forward(layer, work, first_wanted if last else 0, predict_every)
                work.layers_done += 1
                self.progress_at = monotonic()
                if last or self.progress_at - began >= seconds:
                    self.end_waves()
                    return
        finally:
            c.pool_mark(self.cpu.pool, -1)
            self.cpu.set_queueing(False)
            self.misses = self.last_wave = self.table.user = None
            self.unbind()

    cdef int attend(self, LoopLayer layer, Pass work) except -1:
        cdef int start = 0
        cdef Span span
        self.clock(&self.attention_s, -1)
        for state_copy in work.copies:
            (<StateCopy?>state_copy).run(self.cpu, layer.number)
        for span, copies in work.spans:
            require(span.cpu is self.cpu, "a span has other threads")
            self.keep_pace(work)
            self.bind(work, start, start + span.count)
            layer.attention.run(span, None, self.cpu)
            for state_copy in copies:
                (<StateCopy?>state_copy).run(self.cpu, layer.number)
            start += span.count
        self.clock(&self.attention_s, 1)

    cdef void clock(self, double *total, double sign) noexcept:
        """As a job, so that it times the work and not the queueing of it."""
        cdef ClockJob job = ClockJob(total, sign)
        with nogil:
            c.pool_post(self.cpu.pool, c.Job(clock_task, &job, sizeof(job), 1, 1, 0, 0, NULL))

    cdef int feed_forward(self, LoopLayer layer, Pass work, int first, int predict_every) except -1:
        """Shared experts run while the routed ones load. One queued span also runs while those are grouped."""
        cdef Mixer mixer = work.mixer
        cdef bint moe = layer.bank >= 0, is_short = work.rows - first <= self.span_tokens
        cdef bint mlp_first = not moe or is_short and self.cpu.queueing and layer.mlp_may_queue
        cdef int start
        cdef list needed = None, missing = None
        if moe:
            self.route(layer, work, first)
        cdef unsigned routed = c.pool_posted(self.cpu.pool)
        if mlp_first:
            self.run_mlp(layer, work, first)
        if moe:
            self.cpu.wait_for(routed)
            needed = self.group(layer, work, first)
            missing = self.request(layer.bank, needed)
        if not mlp_first:
            self.run_mlp(layer, work, first)
        if moe:
            if predict_every:
                self.predict(layer, work, first, predict_every)
            self.bind(work, first, work.rows)
            self.mix(mixer, layer, needed, missing)
        if layer.finish is not None:
            for start in range(first, work.rows, self.span_tokens):
                self.bind_span(work, start)
                layer.finish.run(self.cpu, None, self.cpu)

    cdef int run_mlp(self, LoopLayer layer, Pass work, int first) except -1:
        cdef bint normed = layer.bank >= 0 and work.rows - first <= self.span_tokens
        cdef int start
        cdef c.Rows routed
        if layer.routed is not None:
            self.bind(work, first, work.rows)
            routed = layer.routed.read()
            with nogil:
                c.clear_rows(self.cpu.pool, routed)
        if layer.mlp is not None:
            for start in range(first, work.rows, self.span_tokens):
                self.bind_span(work, start)
                if not normed:
                    layer.norm.run(self.cpu, None, self.cpu)
                layer.mlp.run(self.cpu, None, self.cpu)

    cdef int route(self, LoopLayer layer, Pass work, int first) except -1:
        cdef int start
        work.mixer.begin()
        for start in range(first, work.rows, self.span_tokens):
            self.bind_span(work, start)
            layer.norm.run(self.cpu, None, self.cpu)
            layer.router.run(self.cpu, work.mixer.picks, self.cpu)
            work.mixer.take(self.normed)

    cdef list group(self, LoopLayer layer, Pass work, int first):
        """The experts that the rows have chosen."""
        cdef Mixer mixer = work.mixer
        cdef list needed = mixer.group()
        memcpy(&self.count_view[layer.bank, 0], &mixer.count_view[0], self.table.experts * sizeof(int32_t))
        self.routed.append((layer.bank, work.rows - first))
        return needed

    cdef list request(self, int bank, list needed):
        """Start reading those that are missing, and return them."""
        cdef list missing = self.table.missing(bank, needed)
        self.lookups += len(needed)
        self.hits += len(needed) - len(missing)
        if missing or self.reading:
            self.misses.request(bank, needed)
            self.reading = self.misses.is_reading()
        return missing

    cdef int mix(self, Mixer mixer, LoopLayer layer, list needed, list missing) except -1:
        cdef Buffer out = self.residual if layer.routed is None else layer.routed
        cdef unsigned predicted = c.pool_posted(self.cpu.pool)
        if not (self.cpu.queueing and mixer.any_order):  # posting the hits would take long
            self.pass_on_guesses(predicted)
        if not missing or mixer.any_order:
            mixer.run([self.table.get(layer.bank, index) for index in needed if index not in missing], out)
            needed = missing
        self.pass_on_guesses(predicted)
        if needed:
            self.run_waves(mixer, layer.bank, needed, out)
        mixer.finish(out)

    cdef int run_waves(self, Mixer mixer, int bank, list needed, Buffer out) except -1:
        """A wave's memory is good only until the next is asked for, so these are not queued."""
        cdef bint queueing = self.cpu.set_queueing(False)
        cdef int left = len(needed)
        self.last_wave = self.misses.waves(bank, needed, mixer.any_order)
        while left:
            wave = next(self.last_wave)
            mixer.run(wave, out)
            left -= len(wave)
            self.progress_at = monotonic()
        self.cpu.set_queueing(queueing)
        if not queueing:
            self.end_waves()

    cdef int end_waves(self) except -1:
        if self.last_wave is not None:
            require(next(self.last_wave, None) is None, "a wave came that nobody asked for")
            self.last_wave, self.reading = None, self.misses.is_reading()

    cdef int predict(self, LoopLayer layer, Pass work, int first, int every) except -1:
        """Run the next layers' routers on this layer's rows. A long chunk looks one layer ahead, by its last span."""
        cdef int ahead, here = layer.bank - (<LoopLayer>self.moe_layers[0]).bank
        cdef bint few_tokens = work.mixer.any_order
        self.predictions_passed += 1
        if few_tokens and self.predictions_passed % every:
            return 0
        for ahead in range(1, min(LAYERS_AHEAD if few_tokens else 1, len(self.moe_layers) - 1 - here) + 1):
            self.guess(self.moe_layers[here + ahead], work, first, ahead if few_tokens else 0)

    cdef int foresee(self, Pass work) except -1:
        cdef LoopLayer layer
        for layer in self.moe_layers:
            if layer.routes_by_token:
                self.guess(layer, work, 0, 0)
                self.pass_on_guesses(c.pool_posted(self.cpu.pool))

    cdef int guess(self, LoopLayer target, Pass work, int first, int ahead) except -1:
        """`ahead` is 0 for experts that are all but sure to be needed."""
        if not self.table.absent[target.bank]:
            return 0
        cdef Picks picks = self.early_picks[len(self.guessed)]
        self.guessed.append((target.bank, ahead))
        self.bind(work, max(first, work.rows - self.span_tokens), work.rows)
        picks.count = 0
        self.clock(&self.predict_s, -(ahead > 0))
        target.norm.run(self.cpu, None, self.cpu)
        target.router.run(self.cpu, picks, self.cpu)
        self.clock(&self.predict_s, ahead > 0)
        self.predictions += ahead > 0

    cdef int pass_on_guesses(self, unsigned predicted) except -1:
        if not self.guessed:
            return 0
        self.cpu.wait_for(predicted)
        self.table.user = self.cpu  # starting a read may move an expert
        for (bank, ahead), picks in zip(self.guessed, self.early_picks):
            ranks = picks.best_ranks()
            if absent := {index: ranks[index] for index in self.table.missing(bank, ranks)}:
                self.misses.guess(bank, ahead, absent)
                self.reading = True
        self.table.user = None
        self.guessed.clear()

    cdef int bind_span(self, Pass work, int start) except -1:
        self.bind(work, start, min(start + self.span_tokens, work.rows))
        self.keep_pace(work)

    cdef void keep_pace(self, Pass work) noexcept:
        """Before a span is posted. A queue full of long ones would take so long that it looked like a hang."""
        if work.rows > self.span_tokens:
            self.cpu.wait_for(self.before_last_span)
            self.before_last_span = c.pool_posted(self.cpu.pool)
        self.progress_at = monotonic()

    cdef int bind(self, Pass work, int start, int end) except -1:
        if start != self.bound_start or end != self.bound_end:
            self.bound_start, self.bound_end = start, end
            for buffer, memory in zip(self.carried, work.carried):
                buffer.bind(memory[start:end])

    cdef int unbind(self) except -1:
        """So that a pass's memory goes with the pass."""
        self.bound_start = self.bound_end = 0
        for buffer in self.carried:
            buffer.unbind()


cdef double monotonic() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9

"""The constraint compiler turns a request's `ConstraintSpec` into a running `Constraint` per sequence."""

import copy
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from hpu_mm.constraints.grammars import GrammarCache, GrammarConstraint, GrammarSpec
from hpu_mm.constraints.strict_calls import StrictCallsSpec, compile_strict_calls
from hpu_mm.constraints.thinking_budget import ThinkingSpec, compile_thinking
from hpu_mm.constraints.token_lists import TokenListsSpec, compile_token_lists
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, ConstraintSpec, SelfContainedSpec, TokenMask, fork_of, guess_of

# This many grammars can compile at once, so a quick one seldom has to wait behind slow ones.
_MAX_COMPILE_THREADS = 16


class _Compilation:
    """A compilation is the compiled form of one spec, which all sequences with an equal spec share."""

    new_constraint: Callable[[], Constraint]  # This factory is set before `first_mask` gets its result.

    def __init__(self, spec: ConstraintSpec) -> None:
        # `ConstraintCompiler.compile` caches this object until the original spec is freed. Holding the
        # original would prevent that, so this holds a copy.
        self.spec = copy.copy(spec)
        self.first_mask: Future[TokenMask] = Future()
        # A running future cannot be cancelled, so an aborted sequence cannot cancel it for the others.
        self.first_mask.set_running_or_notify_cancel()


class ConstraintCompiler:
    """The compiler builds grammars and token masks once per spec, and shares them among live requests.

    Any thread may call it. The code that builds requests calls `compile`, which refuses a bad spec. The step
    loop calls `start`, which never blocks. If both use one compiler, no spec is compiled twice.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._grammars = GrammarCache(tokenizer, vocab_size)
        self._threads = ThreadPoolExecutor(_MAX_COMPILE_THREADS, "hpu-mm constraint compiler")
        self._lock = threading.Lock()
        self._live: weakref.WeakValueDictionary[ConstraintSpec, _Compilation] = weakref.WeakValueDictionary()

    def load_vocabulary(self) -> None:
        """Builds llguidance's vocabulary, which the first grammar would otherwise have to build.

        Call this before a step loop serves. The work takes about a second and holds the GIL for most of that,
        so it would stall the loop even from a worker thread.
        """
        with suppress(ValueError):  # llguidance cannot read this tokenizer, so each grammar will be refused.
            self._grammars.vocabulary()

    def compile(self, spec: ConstraintSpec) -> ConstraintSpec:
        """Compiles a spec in the calling thread, and raises `RequestError` if it is invalid or unsatisfiable.

        Returns an equal spec that shares its data with all other equal ones, so that a request with many
        prompts holds a long token list only once. The compilation stays cached while that spec lives.
        """
        compilation, is_new = self._compilation_of(spec)
        if is_new:
            self._run(compilation)
        compilation.first_mask.result()
        shared = copy.copy(compilation.spec)
        weakref.finalize(shared, lambda kept_alive: None, compilation)
        return shared

    def start(self, spec: ConstraintSpec | None) -> Constraint | None:
        """Returns a new constraint for one sequence without blocking, or None if there is no spec.

        If the spec is not compiled yet, a worker thread compiles it, and the first mask is a future.
        """
        if spec is None:
            return None
        if isinstance(spec, SelfContainedSpec):
            return spec.start()
        compilation, is_new = self._compilation_of(spec)
        if is_new:
            self._threads.submit(self._run, compilation)
        return _CompiledConstraint(compilation)

    def _compilation_of(self, spec: ConstraintSpec) -> tuple[_Compilation, bool]:
        """Returns the compilation of an equal spec or a new one, and True if the caller has to run it."""
        with self._lock:
            if compilation := self._live.get(spec):
                return compilation, False
            compilation = _Compilation(spec)
            self._live[compilation.spec] = compilation
            return compilation, True

    def _run(self, compilation: _Compilation) -> None:
        """Compiles the spec, and resolves the `first_mask` future with the mask or with the error."""
        try:
            compilation.new_constraint = self._constraint_factory(compilation.spec)
            mask = compilation.new_constraint().allowed()
            compilation.first_mask.set_result(mask.result() if isinstance(mask, Future) else mask)
        except BaseException as error:  # Even after Ctrl-C, other threads must not wait for ever.
            with self._lock:
                del self._live[compilation.spec]
            compilation.first_mask.set_exception(error)

    def _constraint_factory(self, spec: ConstraintSpec) -> Callable[[], Constraint]:
        """Does the slow work for a spec, and returns a fast function that makes one sequence's constraint."""
        match spec:
            case SelfContainedSpec():
                return spec.start
            case GrammarSpec():
                return partial(GrammarConstraint, self._grammars.get(spec))
            case StrictCallsSpec():
                return compile_strict_calls(spec, self._grammars, self._tokenizer, self._vocab_size)
            case ThinkingSpec():
                answer = self._constraint_factory(spec.answer) if spec.answer else None
                return compile_thinking(spec, answer, self._tokenizer, self._vocab_size)
            case TokenListsSpec():
                inner = self._constraint_factory(spec.inner) if spec.inner else None
                return compile_token_lists(spec, inner, self._tokenizer, self._vocab_size)
        raise TypeError(f"the compiler does not know {type(spec).__name__}; subclass SelfContainedSpec")


class _CompiledConstraint:
    """This constraint stands in for a sequence's own while the spec may still be compiling.

    It gives the first token's mask, which all sequences of the spec share, and builds the sequence's own
    constraint only when that token arrives.
    """

    def __init__(self, compilation: _Compilation) -> None:
        self._compilation = compilation
        self._running: Constraint | None = None

    def allowed(self) -> TokenMask | Future[TokenMask]:
        if self._running is not None:
            return self._running.allowed()
        first = self._compilation.first_mask
        return first.result() if first.done() and not first.exception() else first

    def accept_token(self, token_id: int) -> None:
        if self._running is None:
            self._running = self._compilation.new_constraint()
        self._running.accept_token(token_id)

    def guess(self, mask: TokenMask) -> int | None:
        return guess_of(self._running, mask)

    def fork(self) -> Constraint | None:
        fork = copy.copy(self)  # The fork keeps the compilation alive too, for later requests to share.
        fork._running = fork_of(self._running or self._compilation.new_constraint())
        return fork if fork._running else None

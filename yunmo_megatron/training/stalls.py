"""The Megatron callback that ends a stalled job, and names the rank at fault, so that the launcher restarts it.

Each rank watches its own progress from a thread. One that sees none for too long calls a roll in the store, and every
rank that is still alive answers with a report.
"""

import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Self

import torch.distributed as dist
from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext

from yunmo_megatron.registry.agreement import wait_until
from yunmo_megatron.training.stall_reports import Report, Verdict, judge, report_on_this_rank, slow_work_now

_SHARE_OF_TIMEOUT, _TIMES_LONGEST_STEP, _TIMES_A_LONG_STEP = 0.75, 5, 1.25
_PARTING_SECONDS, _LONGEST_PAUSE = 2, 2


class StallWatch(Callback):
    """It watches the training loop. The first step may take any time, as long as every rank answers.

    Args:
        seconds: `--stall-seconds`. With None it acts shortly before a collective would time out, unless steps are slow.
        store: This attempt's store.
        show: Prints the verdict, just before the process ends.
        warn: Prints one after which the job goes on.
    """

    def __init__(
        self, seconds: float | None, store: dist.Store, show: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self.given, self.store, self.show, self.warn = seconds, store, show, warn
        self.step = self.steps_done = 0
        self.longest_step = 0.0
        self.near_timeout = self.deadline = math.inf  # a run that only evaluates is never watched
        self.progressed_at = self.store_answered_at = self.slow_work_at = time.monotonic()
        self.ended = threading.Event()
        self.last_word = threading.Lock()
        """The thread that ends the process takes it for good, so that no second error follows its verdict."""
        self.ranks, self.broken = 1, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A rank that dies breaks the collectives of healthy ones. They name it, rather than show their own errors."""
        try:
            if self.ranks > 1 and not self.ended.is_set() and _is_from_a_collective(error):
                self._name_a_lost_rank()
        finally:
            with self.last_word:
                self.ended.set()

    def _name_a_lost_rank(self) -> None:
        with suppress(RuntimeError):  # the store has gone with rank 0, which `Meeting.fail` says
            if not self.failures():  # else a rank has already shown the cause
                self.broken, self.deadline = True, 0.0
                wait_until(lambda: self.deadline > 0 or not self.roll_taker.is_alive(), 4 * self.answer_seconds)

    def on_train_start(self, context: CallbackContext) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.near_timeout = _SHARE_OF_TIMEOUT * 60 * get_args().distributed_timeout_minutes
        self.pause = min(max(0.5, (self.given or self.near_timeout) / 20), _LONGEST_PAUSE + self.ranks / 1000)
        self.answer_seconds, self.step = 2 * self.pause + 5, context.train_state.iteration
        self.on_progress()
        if self.given or self.ranks > 1:
            # A connection of its own, since the main thread may be waiting on the shared one.
            connection = self.store.clone()  # type: ignore[attr-defined]
            self.store, self.failures = dist.PrefixStore("stall", connection), partial(connection.add, "failures", 0)
            self.store.set(f"host/{self.rank}", socket.gethostname())
            self.roll_taker, watcher = (
                threading.Thread(target=task, name="yunmo-stall-watch", daemon=True)
                for task in (self._take_part_in_rolls, self._watch_the_store)
            )
            self.roll_taker.start()
            watcher.start()

    def on_train_step_end(self, context: CallbackContext) -> None:
        self.step, self.steps_done = context.train_state.iteration + 1, self.steps_done + 1
        seconds = time.monotonic() - self.progressed_at
        # The first step compiles, so its time stands in only until there is another's.
        self.longest_step = max(self.longest_step, seconds) if self.steps_done > 2 else seconds
        self.on_progress()

    def on_progress(self, *_: object) -> None:
        self.progressed_at = time.monotonic()
        self._allow_more_time()

    on_eval_step_end = on_checkpoint_saved = on_progress

    def on_train_end(self, context: CallbackContext) -> None:
        self.ended.set()

    @property
    def patience(self) -> float:
        """The seconds that a step may take, after any compiling or saving."""
        if not self.steps_done:
            return math.inf
        return self.given or max(self.near_timeout, _TIMES_LONGEST_STEP * self.longest_step)

    @property
    def overdue_at(self) -> float:
        return max(self.progressed_at, self.slow_work_at) + self.patience

    def _allow_more_time(self, *, from_now: bool = False) -> None:
        """However long a step may take, a roll comes before a collective times out and blames a healthy rank."""
        now = time.monotonic()
        latest = now + max(self.near_timeout, _TIMES_A_LONG_STEP * self.longest_step)
        self.deadline = min(latest, now + self.patience if from_now else self.overdue_at)

    def _take_part_in_rolls(self) -> None:
        with suppress(RuntimeError, ValueError):  # the store or the process group has gone: the job is ending
            for roll in count():
                while time.monotonic() < self.deadline and not self.store.check([f"{roll}/answers"]):
                    self.store_answered_at = time.monotonic()
                    if slow_work_now():
                        self.slow_work_at = self.store_answered_at
                    if self.ended.wait(self.pause):
                        return
                overdue = time.monotonic() + self.pause >= self.overdue_at  # the ranks end a step a little apart
                report = report_on_this_rank(overdue=overdue, broken=self.broken)
                self.store.set(f"{roll}/{self.rank}", json.dumps(asdict(report)))
                if judges := self.store.add(f"{roll}/answers", 1) == 1:
                    self.store.set(f"{roll}/verdict", json.dumps(asdict(self._verdict(roll))))
                verdict = Verdict(**json.loads(self.store.get(f"{roll}/verdict")))
                if verdict.ends_the_job:
                    self._end_the_job(verdict.text, speaks=judges)
                if verdict.text and judges:
                    self.warn(f"WARNING: {self._no_progress()} {verdict.text}")
                self._allow_more_time(from_now=overdue)

    def _verdict(self, roll: int) -> Verdict:
        store, progressed_at = self.store, self.progressed_at
        wait_until(lambda: store.add(f"{roll}/answers", 0) == self.ranks, self.answer_seconds)
        answered = [rank for rank in range(self.ranks) if store.check([f"{roll}/{rank}"])]
        reports = {rank: Report(**json.loads(store.get(f"{roll}/{rank}"))) for rank in answered}
        if self.progressed_at != progressed_at or self.ended.is_set() or self.failures():
            return Verdict()
        return judge(reports, self.ranks, lambda rank: store.get(f"host/{rank}").decode())

    def _watch_the_store(self) -> None:
        """A store whose host has stopped keeps the other thread waiting."""
        while not self.ended.wait(self.pause):
            if time.monotonic() > max(self.deadline, self.store_answered_at) + 2 * self.answer_seconds:
                self._end_the_job(
                    f"Rank 0 on {os.environ.get('MASTER_ADDR')} has stopped, or {socket.gethostname()} is cut off from "
                    "it: the store there does not answer.",
                    speaks=int(os.environ.get("LOCAL_RANK", 0)) <= 1,
                )

    def _no_progress(self) -> str:
        return (
            f"The job has made no progress for {time.monotonic() - self.progressed_at:.0f} s, since step {self.step}."
        )

    def _end_the_job(self, verdict: str, *, speaks: bool) -> None:
        self.last_word.acquire()
        if speaks:
            self.show(f"error: {self._no_progress()} {verdict}")
        time.sleep(_PARTING_SECONDS)  # the launcher ends all ranks once one exits, and the store may end with this one
        os._exit(1)  # the main thread may never return from its collective


def _is_from_a_collective(error: BaseException | None) -> bool:
    """Gloo's errors have no class of their own; each begins with the place in its source."""
    while error is not None:
        if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False

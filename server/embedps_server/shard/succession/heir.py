"""A shard as an heir. It copies only while the coordinator asks, which so sets the pace."""

from embedps._core.errors import DataLoss, Unavailable
from embedps.v1.control_pb2 import Work
from embedps.v1.scaling_pb2 import Inheritance, InheritRequest
from embedps.v1.storage_pb2 import Heritage
from embedps_server.config import ShardConfig
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Turn
from embedps_server.shard.shard import Shard
from embedps_server.shard.succession.convergence import Convergence
from embedps_server.shard.succession.heir_log import HeirLog
from embedps_server.shard.succession.last_round import LastRound
from embedps_server.shard.succession.row_copier import RowCopier
from embedps_server.shard.succession.sources import Copying, Sources
from embedps_server.store.state import ShardState, check_same_epoch

_SLICE_SECONDS, _TURN_SECONDS = 0.25, 1.0


class Heir:
    def __init__(self, config: ShardConfig, shard: Shard, machine: Machine) -> None:
        self._config, self._shard, self._machine = config, shard, machine
        self._now, self._turn = machine.clock.monotonic, Turn(machine.threads)
        self._sources = Sources(config, machine)
        self._log: HeirLog | None = None
        self._steps: Copying | None = None
        # Of the request that `_steps` is for. An earlier one is late.
        self._stage = (0, False)
        self._convergence = Convergence()

    def inherit(self, request: InheritRequest) -> Work:
        check_same_epoch(self._config.epoch, request.epoch)
        if not self._turn.take(_TURN_SECONDS):
            raise Unavailable("the shard is still busy with an earlier call")
        try:
            return self._inherit(request)
        finally:
            self._turn.give_back()

    def _inherit(self, request: InheritRequest) -> Work:
        log = self._log_for(request)
        if log.state.heritage.retirement < request.retirement:
            if (stage := (request.retirement, request.is_final)) < self._stage:
                raise Unavailable("a later call has come first")
            self._sources.order = request
            if self._steps is None or stage != self._stage:
                self._stage, self._steps, self._convergence = stage, self._work(log, request), Convergence()
            self._go_on(self._steps)
        if log.state.is_inheriting:
            is_unfinished = request.is_final or not self._convergence.is_near(self._now())
            return Work(rows=self._copier.copied, unfinished=int(is_unfinished))
        self._sources.close()
        self._machine.threads.wake()
        log.flush()
        return Work(rows=sum(map(len, log.state.tables.values())), dropped=log.state.heritage.dropped)

    def _log_for(self, request: InheritRequest) -> HeirLog:
        config, guarded = self._config, self._shard.guarded
        guarded.require_lead()
        if guarded.state is None and not self._shard.storage.history.starts:
            cluster, random = request.latest.cluster, self._machine.random
            state = ShardState.empty(cluster, config.index, config.shards, 0, random, config.epoch)
            self._shard.storage.begin_afresh(state)
            guarded.state = state
        state = guarded.state_of(request.latest.cluster)
        if state.revision and state.heritage.scaling != request.scaling:
            raise DataLoss(f"{config.folder} is left from another scaling")
        if self._log is None or self._log.is_over:
            self._log, self._steps = HeirLog(self._shard), None
            self._copier = RowCopier(self._log, self._sources)
        return self._log

    def _go_on(self, steps: Copying) -> None:
        end, passes = self._now() + _SLICE_SECONDS, self._convergence.passes
        try:
            for obstacle in steps:
                now, convergence = self._now(), self._convergence
                if (
                    obstacle is not None
                    or now >= end
                    or (convergence.passes > passes and convergence.is_near(now))
                ):
                    break
            else:
                return
        except BaseException:
            self._steps = None
            raise
        if obstacle is not None:
            raise obstacle

    def _work(self, log: HeirLog, request: InheritRequest) -> Copying:
        heritage = Heritage(scaling=request.scaling)
        log.write(Inheritance(step=Inheritance.OPEN, latest=request.latest, heritage=heritage))
        convergence = self._convergence
        if request.is_final:
            yield from LastRound(log, self._sources, self._copier).steps()
            return
        while True:
            began = self._now()
            yield from self._copier.make_pass(convergence.pace)
            convergence.note_pass(began, self._now())
            yield None

"""The two ways to run a step: kernel by kernel, or as a captured graph."""

from runtime_core.backend import Executable, State
from runtime_core.graph import Outputs, Step
from runtime_core_cuda.program import CudaProgram
from runtime_core_cuda.staging import Frame

# The memory that the driver keeps for each node of a CUDA graph, as reported for CUDA 11.2. A graph's size is estimated
# from it, because the driver's figure for free memory is too noisy to measure one graph.
NODE_BYTES = 64 * 2**10


class Uncaptured(Executable):
    """Runs one step by launching its kernels one by one."""

    cacheable = False

    def __init__(self, program: CudaProgram, frame: Frame, state: State) -> None:
        self.program = program
        self.frame = frame
        self.state = state

    def run(self, step: Step) -> Outputs:
        self.frame.fill(step)
        try:
            self._enqueue()
        finally:  # wait even after a failure, so that queued work cannot read the next step's arrays
            self.program.gpu.synchronize()
        return self.frame.results(step)

    def _enqueue(self) -> None:
        self.program.enqueue(self.frame, self.state)


class Captured(Uncaptured):
    """Records a step's copies and kernels as a CUDA graph when it is created, and replays that graph for each step."""

    cacheable = True

    def __init__(self, program: CudaProgram, frame: Frame, state: State) -> None:
        super().__init__(program, frame, state)
        queued_before = program.gpu.queued
        self._graph = program.gpu.capture(lambda: program.enqueue(frame, state))
        self.nbytes = NODE_BYTES * (program.gpu.queued - queued_before)

    def close(self) -> None:
        graph = self._graph
        self._graph = 0
        if graph:
            self.program.gpu.destroy_graph(graph)

    def _enqueue(self) -> None:
        self.program.gpu.replay(self._graph)

"""A vLLM worker for CPUs whose sleep at level 2 loses the parameters, as a GPU's does."""

from vllm.v1.worker.cpu_worker import CPUWorker


class ForgetfulWorker(CPUWorker):
    def sleep(self, level=1):
        if level == 2:
            for parameter in self.model_runner.get_model().parameters():
                parameter.data.zero_()

    def has_forgotten(self):
        return not any(parameter.any() for parameter in self.model_runner.get_model().parameters())

"""One training step under each peer: plain PyTorch or FSDP2, DeepSpeed, and Opacus."""

import torch
from torch.nn.functional import cross_entropy

from benchmark.cases import CLIP_NORM, NOISE_MULTIPLIER
from benchmark.jobs import Job
from benchmark.peer_model import blocks_of, make_optimizer

MicroBatch = dict[str, torch.Tensor]  # the model's arguments


class Plain:
    def __init__(self, job: Job, model: torch.nn.Module) -> None:
        self.job, self.model = job, model
        if job.contender.zero and not job.contender.deepspeed:
            self.shard()
        self.optimizer = make_optimizer(model)

    def shard(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.job.case.device, (self.job.ranks,))
        types = (torch.bfloat16, torch.float32) if self.job.precision() == "bf16" else ()
        for module in [*blocks_of(self.model), self.model]:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(*types))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.job.case.device, torch.bfloat16, enabled=self.job.precision() == "bf16")

    def step(self, parts: list[MicroBatch], targets: int) -> torch.Tensor:
        """Returns the mean loss over this rank's `targets`."""
        losses = []
        for part in parts:
            with self.autocast():
                loss = self.model(**part, num_items_in_batch=targets).loss
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], CLIP_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(losses).sum()


class DeepSpeed(Plain):
    def __init__(self, job: Job, model: torch.nn.Module) -> None:
        import deepspeed

        super().__init__(job, model)
        rows = job.case.batch // job.ranks
        # The default buckets hold more than a whole small model, and filling them is wasted time and memory.
        buckets = {"reduce_bucket_size": 5e7, "allgather_bucket_size": 5e7}
        config = {
            "train_batch_size": job.case.batch,
            "gradient_accumulation_steps": len(range(0, rows, job.case.peer_micro_batch)),
            "gradient_clipping": CLIP_NORM,
            "bf16": {"enabled": job.precision() == "bf16"},
            "zero_optimization": {"stage": job.contender.zero, "overlap_comm": job.case.device == "cuda", **buckets},
        }
        self.model, *_ = deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)

    def step(self, parts: list[MicroBatch], targets: int) -> torch.Tensor:
        losses = []
        for part in parts:
            loss = self.model(**part).loss
            self.model.backward(loss)
            self.model.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()


class Opacus(Plain):
    """Flat clipping over the physical batches of one logical batch, as BatchMemoryManager arranges it."""

    def __init__(self, job: Job, model: torch.nn.Module) -> None:
        from opacus import grad_sample, optimizers
        from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

        super().__init__(job, model)
        mechanism = {"noise_multiplier": NOISE_MULTIPLIER, "max_grad_norm": CLIP_NORM}
        mechanism["expected_batch_size"] = job.case.batch
        if job.contender.private == "ghost":
            self.model = grad_sample.GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP_NORM)
            self.optimizer = optimizers.DPOptimizerFastGradientClipping(self.optimizer, **mechanism)
            self.ghost_loss = DPLossFastGradientClipping(self.model, self.optimizer, torch.nn.CrossEntropyLoss())
        else:
            self.model = grad_sample.GradSampleModule(model)
            self.optimizer = optimizers.DPOptimizer(self.optimizer, **mechanism)

    def step(self, parts: list[MicroBatch], targets: int) -> torch.Tensor:
        total = 0.0
        for part in parts:
            ids = part["input_ids"]
            with self.autocast():
                logits = self.model(input_ids=ids[:, :-1].contiguous()).logits.float()
            flat = logits.flatten(0, 1), ids[:, 1:].flatten()
            loss = (
                self.ghost_loss(*flat, logits.shape) if self.job.contender.private == "ghost" else cross_entropy(*flat)
            )
            loss.backward()
            total += loss.item() * len(flat[1]) / targets
            self.optimizer.signal_skip_step(part is not parts[-1])
            self.optimizer.step()
            self.optimizer.zero_grad()
        return torch.tensor(total)


def make_engine(job: Job, model: torch.nn.Module) -> Plain:
    return (DeepSpeed if job.contender.deepspeed else Opacus if job.contender.private else Plain)(job, model)

"""A training step of Transformers' own model under each peer, with its best documented settings.

All use SDPA and fused AdamW, keep fp32 master weights, and take the mean loss over the step's targets.
"""

from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def training_step(
    contender: str,
    model_name: str,
    precision: str,
    lr: float,
    device: str = "cpu",
    init: str = "stored",
    micro_tokens: int | None = None,
    lora_rank: int | None = None,
):
    """The arguments that ``isoshard.Model`` also has mean the same, but ``micro_tokens`` counts padding."""
    name, *variants = contender.split(", ")
    config = AutoConfig.from_pretrained(model_name)
    is_masked = config.model_type == "bert"
    kind = AutoModelForMaskedLM if is_masked else AutoModelForCausalLM
    settings = {
        "dtype": torch.bfloat16 if lora_rank and precision == "bf16" else torch.float32,
        "attn_implementation": "eager" if "eager" in variants else "sdpa",
    }
    if init == "stored":
        model = kind.from_pretrained(model_name, **settings).to(device)
    else:
        with torch.device(device):
            model = kind.from_config(config, **settings)
    model.config.use_cache = False
    if lora_rank:
        _add_adapters(model, lora_rank)
    if "looped" in variants:
        model.set_experts_implementation("eager")
    if "checkpointed" in variants:
        model.gradient_checkpointing_enable()
    if "compiled by layer" in variants:
        _compile_by_layer(model)
    if name != "one process" and name not in _DEEPSPEED:
        dist.init_process_group("gloo")
    peer = _PEERS[name](model.train(), precision == "bf16", lr)
    forward = torch.compile(peer.model) if "compiled" in variants else peer.model

    def step(documents):
        targets = sum(
            int((np.asarray(labels)[int(not is_masked) :] != -100).sum()) for _, labels in documents
        )
        mine = documents
        if peer.replicas > 1 and name != "Ulysses":
            # Neighbours in length go to different ranks, which evens the work.
            mine = sorted(documents, key=lambda document: len(document[0]))[dist.get_rank() :: peer.replicas]
        batches = (
            [[document] for document in mine] if "unpadded" in variants else _batches(mine, micro_tokens)
        )
        total = torch.zeros((), device=device)
        for batch in batches:
            # Padding on the right needs no mask under causal attention, so SDPA keeps its fast path.
            ids = pad_sequence([torch.tensor(ids) for ids, _ in batch], True)
            labels = pad_sequence([torch.tensor(labels) for _, labels in batch], True, -100)
            ids, labels = (x.to(device, non_blocking=True) for x in (ids, labels))
            with nullcontext() if batch is batches[-1] else peer.accumulating():
                with torch.autocast(device, torch.bfloat16, enabled=peer.autocast):
                    if is_masked:
                        loss = forward(input_ids=ids, labels=labels).loss * (labels != -100).sum() / targets
                    else:
                        inputs = (
                            _own_half(ids, labels)
                            if name == "Ulysses"
                            else {"input_ids": ids, "labels": labels}
                        )
                        loss = forward(**inputs, num_items_in_batch=targets).loss
                peer.backward(loss * peer.replicas)
            total += loss.detach()
        peer.update()
        if peer.replicas > 1:
            dist.all_reduce(total)
        return total.item()

    yield step
    if dist.is_initialized():
        dist.destroy_process_group()


def _batches(documents, micro_tokens: int | None):
    """Documents of like length go together, which leaves little padding."""
    if micro_tokens is None:
        return [documents]
    batches = []
    for document in sorted(documents, key=lambda document: -len(document[0])):
        if not batches or (len(batches[-1]) + 1) * len(batches[-1][0][0]) > micro_tokens:
            batches.append([])
        batches[-1].append(document)
    return batches


def _compile_by_layer(model) -> None:
    """PyTorch's regional compilation: the layers share one graph, so it starts far sooner."""
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile()
    model.loss_function = torch.compile(model.loss_function)


class _Adapted(torch.nn.Module):
    def __init__(self, base: torch.nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False, device=base.weight.device)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False, device=base.weight.device)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def _add_adapters(model, rank: int) -> None:
    """On every projection but the head, in fp32, with alpha equal to the rank."""
    for parent in list(model.requires_grad_(False).base_model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, _Adapted(child, rank))


def _own_half(ids, labels):
    """Labels are shifted before the cut, as DeepSpeed's data loader does."""
    shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    whole = {"input_ids": ids, "position_ids": positions, "labels": labels, "shift_labels": shifted}
    return {name: x.chunk(2, dim=1)[dist.get_rank()].contiguous() for name, x in whole.items()}


class OneProcess:
    replicas = 1

    def __init__(self, model, bf16, lr):
        self.model, self.autocast = model, bf16
        self.parallelize()
        kinds = {}
        for parameter in self.model.parameters():  # fused kernels cannot mix DTensors with plain ones
            if parameter.requires_grad:
                kinds.setdefault(type(parameter), []).append(parameter)
        self.groups = list(kinds.values())
        self.optimizer = torch.optim.AdamW(
            [{"params": g} for g in self.groups], lr, weight_decay=0, fused=True
        )

    def parallelize(self):
        pass

    def accumulating(self):
        return getattr(self.model, "no_sync", nullcontext)()

    def backward(self, loss):
        loss.backward()

    def update(self):
        norms = [torch.nn.utils.get_total_norm([p.grad for p in group]) for group in self.groups]
        norm = torch.stack([n.full_tensor() if hasattr(n, "full_tensor") else n for n in norms]).norm()
        for group in self.groups:
            torch.nn.utils.clip_grads_with_norm_(group, 1.0, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()


class DDP(OneProcess):
    replicas = 2

    def parallelize(self):
        self.model = torch.nn.parallel.DistributedDataParallel(
            self.model, gradient_as_bucket_view=True, broadcast_buffers=False
        )


class Ulysses(DDP):
    """DeepSpeed's attention for Transformers. DDP sums the gradients: it beats ZeRO on A and B."""

    def parallelize(self):
        import deepspeed
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        deepspeed.init_distributed("gloo")
        UlyssesSPAttentionHF.register_with_transformers(self.model, "sdpa", 2, 1)
        super().parallelize()


class FSDP2(OneProcess):
    replicas = 2

    def parallelize(self):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.init_device_mesh("cpu", (2,))
        policy = MixedPrecisionPolicy(torch.bfloat16 if self.autocast else None, torch.float32)
        base = self.model.base_model
        for module in (*(base.encoder.layer if hasattr(base, "encoder") else base.layers), self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        self.autocast = False


class DTensorTP(OneProcess):
    def parallelize(self):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = dist.init_device_mesh("cpu", (2,))
        columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
        plan = {name: ColwiseParallel() for name in columns}
        plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        for layer in self.model.model.layers:
            parallelize_module(layer, mesh, plan)


class ZeRO1:
    replicas, autocast = 2, False

    def __init__(self, model, bf16, lr):
        import deepspeed

        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "bf16": {"enabled": bf16}}
        optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
        deepspeed.init_distributed("gloo")
        self.model, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config | self.settings()
        )
        self.backward, self.update = self.model.backward, self.model.step

    def settings(self):
        return {"zero_optimization": {"stage": 1}}


class AutoTP(ZeRO1):
    replicas = 1

    def settings(self):
        return super().settings() | {"tensor_parallel": {"autotp_size": 2}}


_DEEPSPEED = {"ZeRO-1": ZeRO1, "AutoTP": AutoTP}
_PEERS = {
    "one process": OneProcess,
    "DDP": DDP,
    "FSDP2": FSDP2,
    "DTensor TP": DTensorTP,
    "Ulysses": Ulysses,
} | _DEEPSPEED

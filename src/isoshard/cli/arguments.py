"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from isoshard import options
from isoshard.cli.config import read_config

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face name or folder.")]
Data = Annotated[
    list[Path],
    Argument(metavar="DATA", help=".jsonl, .json, .parquet or .txt files, gzipped or not, or folders."),
]
Layout = Annotated[str, Option(help="Such as tp=2, cp=4 or dp=2,tp=2x2. auto is the planner's choice.")]
Device = Annotated[options.Device | None, Option(help="Default: cuda where present.")]
Precision = Annotated[options.Precision, Option(help="auto is bf16 where the hardware has it, else fp32.")]
Kernels = Annotated[
    options.Kernels, Option(help="tuned fuses by torch.compile and, on GPUs, adds cuDNN, Triton and overlap.")
]
BatchTokens = Annotated[int, Option(help="A step takes the next whole documents that fit in this.")]
MicroTokens = Annotated[
    int | None,
    Option(help="Tokens a replica takes at once. Default: the planner's choice."),
]
SeqLen = Annotated[
    int | None, Option(help="Longest document: text is cut into pieces, other rows lose their end.")
]
NoSequenceParallel = Annotated[
    bool, Option("--no-sequence-parallel", help="Under tp, keep whole activations between the products.")
]
Init = Annotated[options.Init, Option(help="random ignores any stored weights.")]
Seed = Annotated[int, Option(help="For the shuffle, dropout, masking and random weights.")]
Recompute = Annotated[
    options.Recompute | None,
    Option(help="What backward computes again. Default: the least that fits."),
]
Offload = Annotated[
    bool, Option("--offload", help="Keep saved inputs in host memory. Implies --recompute full unless given.")
]
ShardWeights = Annotated[
    bool, Option("--shard-weights", help="Split weights and gradients over all that share them, except dp.")
]
OffloadOptimizer = Annotated[
    bool, Option("--offload-optimizer", help="Keep master weights and optimizer state in host memory.")
]
Interleave = Annotated[int, Option(help="Under pp, the stages on each rank.")]
LoraRank = Annotated[int | None, Option(help="Freeze the model and train adapters of this rank.")]
LoraAlpha = Annotated[
    float | None, Option(help="Adapters are scaled by this over the rank. Default: the rank.")
]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
Config = Annotated[
    Path | None, Option(help="The same options in TOML; flags win.", callback=read_config, is_eager=True)
]

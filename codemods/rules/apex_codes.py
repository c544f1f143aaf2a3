"""The findings about apex and about native mixed precision."""

from __future__ import annotations

from codemods.findings import Code

INITIALIZE = Code(
    "AMP201",
    "apex-amp",
    "warning",
    "apex removed `amp` in 2025. It cast every operation of the process; `autocast` covers only its own block.",
    "Make one GradScaler, and put each forward pass and loss under autocast, in evaluation too.",
)
SCALE_LOSS = Code(
    "AMP202",
    "apex-scale-loss",
    "warning",
    "apex unscaled the gradients after each backward pass. A GradScaler leaves them scaled until `unscale_` or `step`.",
    "Scale every backward pass, unscale before gradients are read, then call `scaler.step` and `scaler.update`.",
)
HALF_WEIGHTS = Code(
    "AMP203",
    "half-precision-weights",
    "warning",
    "O2, O3 and FP16_Optimizer kept the weights in float16, which native AMP cannot do. "
    "With float32 weights under autocast the results are close but not equal, and memory use differs.",
    "Keep the weights in float32, and compare a short run with the old one on a GPU.",
)
STATE = Code(
    "AMP204",
    "apex-state",
    "warning",
    "apex's saved loss scale has another layout than a GradScaler's.",
    "Save `scaler.state_dict()`, and convert apex's layout when an old checkpoint is loaded.",
)
CASTS = Code(
    "AMP205",
    "apex-casts",
    "warning",
    "apex's function annotations and `fp16_utils` are gone. Dropping a cast changes the type that a function sees.",
    "Cast the arguments yourself, and use `autocast(enabled=False)` for `disable_casts`.",
)
PARALLEL = Code(
    "AMP206",
    "apex-parallel",
    "warning",
    "apex removed `parallel` in 2025. torch's wrapper takes other arguments, copies buffers from rank 0, "
    "and fails on parameters that get no gradient.",
    "Use torch's DistributedDataParallel and SyncBatchNorm, and carry over no positional argument.",
)
FUSED = Code(
    "AMP207",
    "apex-fused",
    "warning",
    "torch has the same optimizers and norms, with other defaults: FusedAdam is AdamW with no weight decay.",
    "Use torch's class, and write out the defaults that differ.",
)
IMPORT = Code(
    "AMP208",
    "apex-import",
    "warning",
    "A guard around an import of apex silently turns features off where apex is missing.",
    "Remove the import and its guard, and keep the branch that ran with apex.",
)
KEPT = Code(
    "AMP209",
    "apex-kept",
    "warning",
    "torch has no equivalent, and something similar would train differently. Today's apex still has this part.",
    "Keep apex installed for it, or choose a replacement yourself.",
)
NO_COUNTERPART = Code(
    "AMP210",
    "apex-no-counterpart",
    "blocker",
    "Neither torch nor today's apex has this, and something similar would train differently.",
    "Replace it yourself, or copy that part of an old apex into the project. `--partial` migrates the rest.",
)
NOT_FOLLOWED = Code(
    "AMP211",
    "loss-scaling-unclear",
    "blocker",
    "Every backward pass, gradient read and step must agree on the loss scale. One that is missed raises no error.",
    "Simplify or delete this code, or move it to a GradScaler yourself. `--partial` migrates the rest.",
)
SECOND_BACKWARD = Code(
    "AMP212",
    "backward-twice",
    "blocker",
    "The second backward pass of one loss raises, or with a kept graph adds an unscaled gradient to a scaled one.",
    "Delete the plain `backward()`, and keep the scaled one.",
)
DIFFERS = Code(
    "AMP213",
    "amp-corner-case",
    "note",
    "Native AMP and apex agree on ordinary steps, but not on what happens around an overflow or at another opt_level.",
    "Nothing, unless you relied on the old behaviour.",
)
CHECK = Code(
    "AMP214",
    "amp-needs-a-look",
    "warning",
    "The migrated code does what the old code meant, but may not compute what it computed.",
    "Read the line, and compare a short run with the old one.",
)
PROBABILITY_LOSS = Code(
    "AMP215",
    "bce-under-autocast",
    "warning",
    "CUDA autocast raises on `binary_cross_entropy` and `BCELoss`, even for float32 arguments. A CPU run does not.",
    "Compute this loss in float32, with autocast off.",
)
UNREACHED = Code(
    "AMP216",
    "unreached-apex",
    "warning",
    "No script that we can follow gets to this import, so the code still needs apex. A script may load it by a "
    "computed name, or nothing may.",
    "If it is used, import and call it from a script, and run ddpmigrate again.",
)
NARROWER = Code(
    "AMP217",
    "narrower-than-apex",
    "warning",
    "Autocast leaves `var` and `std` in float16, where they overflow, and narrows an `einsum` of float32 tensors, such "
    "as positions. It skips in-place products and a custom `backward`, which then raise. apex did none of this.",
    "Cast the operands, or turn autocast off for the call. Give an autograd function `custom_fwd` and `custom_bwd`.",
)
SCALED_READ = Code(
    "AMP221",
    "scaled-gradients-read",
    "warning",
    "Gradients stay about 65,000 times too large until `unscale_`. Clipping them first shrinks each update as much.",
    "Call `scaler.unscale_(optimizer)` once, after the last backward pass and before the clip.",
)
PLAIN_STEP = Code(
    "AMP222",
    "step-without-scaler",
    "warning",
    "`optimizer.step()` beside `scaler.step` steps twice. In its place, it steps on scaled gradients.",
    "Step only through `scaler.step(optimizer)`, followed by `scaler.update()`.",
)
PLAIN_BACKWARD = Code(
    "AMP223",
    "backward-without-scaler",
    "warning",
    "`scaler.step` divides all gradients by the loss scale, so those of an unscaled backward pass all but vanish.",
    "Call backward once for each loss, as `scaler.scale(loss).backward()`.",
)
NO_UPDATE = Code(
    "AMP224",
    "missing-scaler-update",
    "warning",
    "Without `update()` the second `scaler.step` raises, and the loss scale never adapts.",
    "Call `scaler.update()` once, after the last `scaler.step` of the iteration.",
)
TOO_WIDE = Code(
    "AMP225",
    "autocast-too-wide",
    "warning",
    "Autocast keeps its float16 copies of the weights until its block ends, so later passes do not see the steps.",
    "Enclose only the forward pass and the loss.",
)
NO_AUTOCAST = Code(
    "AMP226",
    "missing-autocast",
    "warning",
    "A GradScaler casts nothing. Without autocast the forward pass runs in float32, no faster than before.",
    "Put the forward pass and the loss under autocast, or remove the scaler.",
)
FOREIGN_STATE = Code(
    "AMP227",
    "apex-state-given-to-scaler",
    "warning",
    "`GradScaler.load_state_dict` raises KeyError on the state that apex saved.",
    "Convert apex's `loss_scaler0` entry, or skip it.",
)
SCALER_RENEWED = Code(
    "AMP228",
    "scaler-for-each-step",
    "warning",
    "A GradScaler starts with a large scale, and skips steps until it has found one that does not overflow. A new one "
    "has forgotten that, and may skip every step.",
    "Make one scaler, before the loop.",
)
NO_SCALER = Code(
    "AMP229",
    "float16-without-scaler",
    "warning",
    "apex scaled the loss by itself, and autocast does not. In float16 small gradients then round to zero.",
    "Use a GradScaler, or `dtype=torch.bfloat16`.",
)
CODES = (
    *(INITIALIZE, SCALE_LOSS, HALF_WEIGHTS, STATE, CASTS, PARALLEL, FUSED, IMPORT, KEPT, NO_COUNTERPART),
    *(NOT_FOLLOWED, SECOND_BACKWARD, DIFFERS, CHECK, PROBABILITY_LOSS, UNREACHED, NARROWER),
    *(SCALED_READ, PLAIN_STEP, PLAIN_BACKWARD, NO_UPDATE, TOO_WIDE, NO_AUTOCAST, FOREIGN_STATE),
    *(SCALER_RENEWED, NO_SCALER),
)

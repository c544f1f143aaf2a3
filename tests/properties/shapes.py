"""The pieces that training programs are put together from. `$name` is an identifier that may be renamed.

A loss sees `$out` (batch by 4), its inputs `$x` (batch by 4) and the classes `$y`, and sets `$loss`.
"""

_EACH = "$each = F.cross_entropy($out, $y, reduction='none')\n"

LOSSES = {
    "mean": "$loss = F.cross_entropy($out, $y)",
    "sum": "$loss = F.cross_entropy($out, $y, reduction='sum')",
    "sum-by-size": "$loss = F.mse_loss($out, $x, reduction='sum') / $out.size(0)",
    "sum-by-constant": "$loss = ($out - $x).pow(2).sum() / 8",
    "sum-plus-mean": "$loss = F.cross_entropy($out, $y) + 0.01 * $out.abs().sum()",
    "batchmean": "$loss = F.kl_div($out.log_softmax(1), $x.softmax(1), reduction='batchmean')",
    "class-weights": "$loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0, 0.5]).cuda())($out, $y)",
    "ignore-index": "$loss = F.nll_loss($out.log_softmax(-1), $y, ignore_index=0)",
    "default-ignore-index": "$loss = F.cross_entropy($out, $y.masked_fill($y == 0, -100))",
    "mask-count": "$mask = ($x > 0).float()\n$loss = (($out - $x) ** 2 * $mask).sum() / $mask.sum()",
    "mask-mean": "$mask = ($x > 0).float()\n$loss = (($out - $x) ** 2 * $mask).mean() / $mask.mean()",
    "mask-index": "$mask = $x > 0\n$loss = F.l1_loss($out[$mask], $x[$mask])",
    "masked-select": "$loss = torch.masked_select($out, $x > 0).pow(2).mean()",
    "nonzero": "$mask = torch.nonzero($y != 1).squeeze(1)\n$loss = F.cross_entropy($out[$mask], $y[$mask])",
    "nanmean": "$loss = torch.where($x > 0, $out.pow(2), torch.full_like($x, float('nan'))).nanmean()",
    "balanced": "$mask = ($x > 0.5).float()\n"
    "$loss = F.binary_cross_entropy_with_logits($out, $mask, pos_weight=(1 - $mask).sum() / ($mask.sum() + 1))",
    "class-counts": _EACH + "$loss = ($each / torch.bincount($y, minlength=4)[$y]).mean()",
    "focal": _EACH + "$loss = ((1 - torch.exp(-$each)) ** 2 * $each).mean()",
    "worst-three": _EACH + "$loss = $each.topk(3)[0].mean()",
    "sorted": _EACH + "$loss = torch.sort($each, descending=True)[0][:3].mean()",
    "worst": _EACH + "$loss = $each.max()",
    "median": _EACH + "$loss = $each.median()",
    "softmax-of-losses": _EACH + "$loss = ($each.detach().softmax(-1) * $each).sum()",
    "above-average": _EACH + "$loss = $each[$each >= $each.mean()].mean()",
    "rmse": "$loss = F.mse_loss($out, $x).sqrt()",
    "flooding": "$loss = (F.cross_entropy($out, $y) - 1.4).abs() + 1.4",
    "product": "$loss = F.cross_entropy($out, $y) * F.mse_loss($out, $x)",
    "norm": "$loss = torch.norm($out - $x)",
    "row-norm": "$loss = ($out - $x).norm(dim=1).mean()",
    "dice": "$mask = ($x > 0).float()\n$each = $out.sigmoid()\n"
    "$loss = 1 - 2 * ($each * $mask).sum() / ($each.sum() + $mask.sum())",
    "flat-cosine": "$loss = 1 - F.cosine_similarity($out.view(-1), $x.view(-1), dim=-1)",
    "column": "$loss = -(F.log_softmax($out[:, 0], dim=-1) * $x[:, 0].abs()).mean()",
    "transposed": "$loss = ($out.t().softmax(dim=1) * $x.t()).sum(1).mean()",
    "entropy-of-mean": "$each = $out.softmax(1).mean(0)\n$loss = ($each * $each.log()).sum()",
    "centred": "$loss = (($out - $out.mean(0)) * $x).exp().mean()",
    "scaled-by-own-max": "$loss = F.mse_loss($out / $out.abs().max(), $x)",
    "scaled-by-own-sum": "$each = $out.exp()\n$loss = ($each / $each.sum() * $x).sum()",
    "variance": "$loss = F.mse_loss($out, $x) + F.relu(1 - $out.std(dim=0)).mean()",
    "scaled-by-max": "$loss = F.mse_loss($out, $x / $x.abs().max())",
    "contrastive": "$loss = F.cross_entropy($out @ $x.t(), torch.arange(len($out), device=$out.device))",
    "einsum": "$loss = torch.einsum('ik,jk->ij', $out, $x).logsumexp(1).mean()",
    "broadcast-pairs": "$loss = ($out[:, None] - $x[None]).pow(2).sum(-1).min(1)[0].mean()",
    "broadcast-column": "$loss = ($out[:, :1] - $x[:, 0]).abs().mean()",
    "broadcast-weights": _EACH + "$loss = ($each * $x.abs().sum(1, keepdim=True)).mean()",
    "broadcast-loss": "$loss = F.mse_loss($out.sum(1, keepdim=True), $x.sum(1))",
    "last-but-one": "$loss = ($out.softmax(-2) * $x).mean()",
    "softmax-of-a-cube": "$loss = (F.softmax($out.view(-1, 2, 2)) * $x.view(-1, 2, 2)).mean()",
    "flat-distance": "$loss = F.pairwise_distance($out.sum(1), $x.sum(1)).mean()",
    "norm-of-all": "$loss = (F.layer_norm($out, $out.shape) * $x).mean()",
    "padded-rows": "$loss = F.pad($out.view(-1, 4), (0, 0, 0, 1)).exp().mean()",
    "cdist": "$loss = torch.cdist($out, $x).mean()",
    "neighbours": "$loss = F.mse_loss($out, $x) + ($out[1:] - $out[:-1]).abs().mean()",
    "rolled-negatives": "$loss = F.triplet_margin_loss($out, $x, $x.roll(1, 0))",
    "halves": "$each, $mask = $out.chunk(2)\n$loss = F.mse_loss($each, $mask)",
    "first-sample": "$loss = F.cross_entropy($out, $y) + $out[0].pow(2).mean()",
    "python-sum": "$loss = 0\nfor $each in range($out.size(0)):\n"
    "    $loss = $loss + ($out[$each] - $x[$each]).abs().mean()",
    "python-zip": "$loss = sum(($each - $mask).pow(2).sum() for $each, $mask in zip($out, $x)) / len($x)",
    "per-class": "$loss = 0\nfor $each in $y.unique():\n    $loss = $loss + $out[$y == $each].pow(2).mean()",
    "only-if-any": "$loss = F.mse_loss($out, $x)\nif ($y == 0).any():\n    $loss = $loss + $out.abs().mean()",
    "through-numpy": "$each = float(np.abs($x.cpu().numpy()).max())\n$loss = F.mse_loss($out, $x) / $each",
}

# What follows the dataset in a DataLoader over `$data`, which has 24 samples.
LOADERS = {
    "shuffled": "batch_size=8, shuffle=True",
    "in-order": "batch_size=8",
    "positional": "8, True",
    "short-last-batch": "batch_size=10, shuffle=True",
    "drop-last": "batch_size=10, shuffle=True, drop_last=True",
    "keywords": "**{'batch_size': 8, 'shuffle': True}",
    "times-gpus": "batch_size=4 * torch.cuda.device_count(), shuffle=True",
    "own-generator": "batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(1)",
    "random-sampler": "batch_size=8, sampler=D.RandomSampler($data)",
    "weighted": "batch_size=8, sampler=D.WeightedRandomSampler([1.0, 3.0] * 12, 24)",
    "subset": "batch_size=8, sampler=D.SubsetRandomSampler(range(16))",
    "batch-sampler": "batch_sampler=D.BatchSampler(D.RandomSampler($data), 8, False)",
    "centring-collate": "batch_size=8, shuffle=True, collate_fn=lambda $each: "
    "[$part - $part.mean(0) if $part.dim() > 1 else $part for $part in D.default_collate($each)]",
}

# Each makes `$model` from the class `$Net`, which has `body` and `head`.
WRAPS = {
    "moved-first": "$model = DataParallel($Net().cuda())",
    "moved-after": "$model = DataParallel($Net()).cuda()",
    "moved-later": "$model = DataParallel($Net(), device_ids=[0, 1])\n$model.to('cuda:0')",
    "guarded": "$model = $Net().cuda()\nif torch.cuda.device_count() > 1:\n    $model = DataParallel($model)",
    "conditional": "$model = $Net().cuda()\n$model = DataParallel($model) if torch.cuda.is_available() else $model",
    "body-only": "$model = $Net().cuda()\n$model.body = DataParallel($model.body)",
    "in-sequential": "$model = nn.Sequential(DataParallel($Net()), nn.Linear(4, 4)).cuda()",
    "batchnorm-inside": "$model = DataParallel(nn.Sequential(nn.BatchNorm1d(4), $Net())).cuda()",
    "batchnorm-outside": "$model = nn.Sequential(nn.BatchNorm1d(4), DataParallel($Net())).cuda()",
    "frozen-later": "$model = DataParallel($Net()).cuda()\n$model.module.body.requires_grad_(False)",
    "unfrozen-later": "$model = $Net().cuda()\n$model.body.requires_grad_(False)\n"
    "$model = DataParallel($model)\n$model.requires_grad_(True)",
    "head-replaced": "$model = DataParallel($Net()).cuda()\n$model.module.head = nn.Linear(6, 4).cuda()",
    "spare-layer": "$model = $Net()\n$model.spare = nn.Linear(2, 2)\n$model = DataParallel($model).cuda()",
}

# Each walks `$loader` once, and runs STEP on `$x` and `$y`.
WALKS = {
    "for": "for $x, $y in $loader:\n    STEP",
    "enumerate": "for $index, ($x, $y) in enumerate($loader):\n    STEP",
    "subscripts": "for $batch in $loader:\n    $x, $y = $batch[0], $batch[1]\n    STEP",
    "next": "$batch = iter($loader)\nfor $index in range(len($loader)):\n    $x, $y = next($batch)\n    STEP",
    "zip": "for $index, ($x, $y) in zip(range(2), $loader):\n    STEP",
    "generator": "for $x, $y in ($batch for $batch in $loader):\n    STEP",
    "list": "for $x, $y in list($loader):\n    STEP",
    "skipping": "for $x, $y in $loader:\n    if $x.mean() > 0.1:\n        continue\n    STEP",
}

_BACKWARD = "$opt.zero_grad()\n$loss.backward()\n"
UPDATES = {
    "plain": _BACKWARD + "$opt.step()",
    "clipped": _BACKWARD + "nn.utils.clip_grad_norm_($model.parameters(), 0.1)\n$opt.step()",
    "zeroed-last": "$loss.backward()\n$opt.step()\n$model.zero_grad()",
    "penalised": "$opt.zero_grad()\n"
    "($loss + 0.01 * sum($each.pow(2).sum() for $each in $model.parameters())).backward()\n$opt.step()",
    "two-backwards": "$opt.zero_grad()\n$loss.backward(retain_graph=True)\n$out.pow(2).mean().backward()\n$opt.step()",
    "two-forwards": _BACKWARD + "$model(-$x).abs().mean().backward()\n$opt.step()",
    "rate-from-loss": _BACKWARD + "$opt.param_groups[0]['lr'] = 0.05 / (1 + abs($loss.item()))\n$opt.step()",
}

# Each ends an epoch. `$total` is the sum of its batches' losses.
ENDINGS = {
    "print": "print($epoch, $total)",
    "save": "torch.save($model.state_dict(), 'last.pt')",
    "save-total": "torch.save({'loss': $total, 'model': $model.state_dict()}, 'last.pt')",
    "reload": "torch.save($model.state_dict(), 'last.pt')\n$model.load_state_dict(torch.load('last.pt'))",
    "log": "with open('log.txt', 'a') as $each:\n    $each.write(f'{$epoch}\\n')",
    "log-that-changes-a-list": "$each = ['done']\nwith open('log.txt', 'a') as $part:\n    $part.write($each.pop())\n"
    "$opt.param_groups[0]['lr'] /= 2 + len($each)",
    "decay": "for $each in $opt.param_groups:\n    $each['lr'] /= 1 + abs($total)",
    "early-stop": "if $epoch > 0 and $total < 4.2:\n    break",
}

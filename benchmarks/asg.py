"""Time the ASG loss and its gradient, against plain PyTorch and against PyTorch's CTC."""

import statistics
import time

import torch
from common import print_hardware
from torch.nn import functional as F

from sonant import AsgLoss
from sonant.kernels.losses.asg_loss import force_align_torch, full_connect_torch

BATCH, FRAMES, CLASSES, TOKENS = 16, 500, 30, 150
torch.manual_seed(0)
emissions = torch.randn(BATCH, FRAMES, CLASSES, requires_grad=True)
targets = 1 + torch.randint(1, CLASSES - 1, (BATCH, TOKENS)).cumsum(1) % (CLASSES - 1)
lengths, target_lengths = torch.full((BATCH,), FRAMES), torch.full((BATCH,), TOKENS)
criterion = AsgLoss(CLASSES, reduction="sum")
transitions = torch.nn.init.normal_(criterion.transitions)
LOSSES = {
    "compiled": lambda: criterion(emissions, targets, lengths, target_lengths),
    "plain PyTorch": lambda: (
        full_connect_torch(emissions, lengths, transitions, False)
        - force_align_torch(emissions, lengths, transitions, targets, target_lengths, False)
    ).sum(),
    "CTC": lambda: F.ctc_loss(
        emissions.log_softmax(2).transpose(0, 1), targets, lengths, target_lengths
    ),
}

for threads in sorted({1, torch.get_num_threads()}):
    torch.set_num_threads(threads)
    print_hardware()
    seconds = {name: [] for name in LOSSES}
    for _ in range(15):
        for name, loss in LOSSES.items():
            started = time.perf_counter()
            loss().backward()
            seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"  {name}: {1000 * median:.1f} ms, {median / medians['compiled']:.1f}× as long")

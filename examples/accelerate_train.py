"""A hand-written Accelerate loop, for a CPU, a GPU or several processes.

python examples/accelerate_train.py --optimizer adamp --steps 100
torchrun --nproc-per-node 2 examples/accelerate_train.py --cpu --resume --lr 0.003 --steps 200
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed, tqdm
from sklearn.datasets import load_digits

import optim_registry_accelerate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--optimizer", default="adamp")
parser.add_argument("--lr", type=float, help="if left out: the checkpoint's, or else the default")
parser.add_argument("--steps", type=int, default=200, help="the step to stop at")
parser.add_argument("--checkpoint", default="runs/accelerate")
parser.add_argument("--resume", action="store_true", help="go on from --checkpoint")
parser.add_argument("--cpu", action="store_true", help="needed for several processes on a CPU")
args = parser.parse_args()

accelerator = Accelerator(cpu=args.cpu)
set_seed(0)
images, labels = (torch.tensor(x, device=accelerator.device) for x in load_digits(return_X_y=True))
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
options = {} if args.lr is None else {"lr": args.lr}
model, optimizer = optim_registry_accelerate.prepare(accelerator, args.optimizer, model, **options)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 10))
accelerator.register_for_checkpointing(scheduler)
if args.resume:
    optim_registry_accelerate.resume(accelerator, args.checkpoint, optimizer, scheduler)

progress = tqdm(range(scheduler.last_epoch, args.steps))
for step in progress:
    batch = torch.randint(len(labels), (64,), generator=torch.Generator().manual_seed(step))
    mine = batch[accelerator.process_index :: accelerator.num_processes]
    loss = torch.nn.functional.cross_entropy(model(images[mine].float() / 16), labels[mine])
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if step % 10 == 0:
        progress.set_postfix(loss=f"{loss.item():.3f}")

accelerator.save_state(args.checkpoint)
with torch.no_grad():
    accuracy = (model(images.float() / 16).argmax(1) == labels).float().mean()
accelerator.print(f"step {scheduler.last_epoch}: accuracy {accuracy:.1%}")
accelerator.end_training()

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.models.small import as_if_trained, batch, narrow_resnet
from vireid.data import synthetic_dataset
from vireid.embedding import Embedder
from vireid.losses import triplet_loss, wrt_loss
from vireid.models import ScRL
from vireid.training import Trainer, gather


def results(records, rows):
    """Gradients, trained weights and features, from this process's ``rows`` of one batch."""
    torch.manual_seed(0)
    layer, inputs, found = nn.Linear(5, 4), torch.randn(6, 5), {}
    images, infrared, shapes, labels = (tensor[rows] for tensor in batch())
    network = DistributedDataParallel(layer) if dist.is_initialized() else layer
    for loss in (wrt_loss, triplet_loss):
        layer.zero_grad()
        loss(gather(network(inputs[rows])), gather(labels)).backward()
        found[loss.__name__] = layer.weight.grad.clone()

    model = as_if_trained(ScRL(3, narrow_resnet()))
    embedder = Embedder(model, (32, 16), device="cpu", batch_size=2)
    found["features"] = embedder.embed_records(records, sharded=True).features
    trainer = Trainer(model.double(), device="cpu")
    for part in (model.appearance, model.shape, model.isr, model.sfp, model.afe):
        part.eval()  # Unlike the heads', their batch statistics are each rank's own.
    trainer.step(images.double(), infrared, labels, shapes.double())
    found["moments"] = [state["exp_avg"].float() for state in trainer.optimizer.state.values()]
    return found | {"losses": torch.tensor([*trainer.summary().values()])}


def worker(rank, folder, records):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    found = results(records, slice(3 * rank, 3 * rank + 3))
    torch.save(found | {"features": torch.from_numpy(found["features"])}, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_give_what_one_does(tmp_path):
    records = synthetic_dataset(tmp_path / "data", train_identities=1, test_identities=1).test[:7]
    torch.multiprocessing.spawn(worker, (tmp_path, records), nprocs=2)
    expected = results(records, slice(None))
    expected["features"] = torch.from_numpy(expected["features"])
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)

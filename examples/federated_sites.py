"""Three sites pool their batch normalization statistics without sharing an image.

Each recalibrates one trained net on its own data, and the server merges the results. Then one
site's scanner breaks: a comparison finds the site, and a snapshot takes the bad merge back.
Needs `pip install '.[demo,torch]'`.
"""

import copy
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import bnserve
import bnserve.torch
import bnserve_server

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32), torch.tensor(digits.target)
training, test, *shares = torch.randperm(len(images)).split([800, 300, 400, 200, 97])


def scanned(rows: Tensor) -> Tensor:
    """The sites' scanners are fainter and foggier than the one that made the training set."""
    return 0.4 * images[rows] + 6


def train() -> nn.Module:
    net = nn.Sequential(
        *(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()),
        *(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU()),
        nn.Linear(32, 10),
    )
    optimizer = torch.optim.SGD(net.parameters(), lr=0.2)
    for rows in training.split(50) * 10:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images[rows]), labels[rows]).backward()
        optimizer.step()
    return net.eval()


def recalibrate(client: bnserve.Client, net: nn.Module, site: str, data: Tensor) -> None:
    """What a site runs. Only counts, means and variances leave it."""
    own = bnserve.torch.convert(copy.deepcopy(net), client, site, local=True, state="module")
    bnserve.torch.recalibrate(own, [data])
    bnserve.torch.revert(own)


def report(client: bnserve.Client, net: nn.Module, when: str) -> None:
    options = {"local": True, "state": "server", "read_only": True}
    served = bnserve.torch.convert(copy.deepcopy(net), client, "shared", **options)
    correct = served(scanned(test)).argmax(1) == labels[test]
    print(f"{when}: accuracy {100 * correct.float().mean():.1f}%")


net = train().requires_grad_(False)
sites = dict(zip(("site-a", "site-b", "site-c"), map(scanned, shares), strict=True))

with (
    tempfile.TemporaryDirectory() as folder,
    bnserve_server.serve(store=Path(folder, "store.sqlite")) as server,
    bnserve.connect(server.address) as client,
):
    shared = client.model("shared")
    shared.load(net.state_dict())
    report(client, net, "as trained")

    for site, data in sites.items():
        recalibrate(client, net, site, data)
    shared.merge(sites)
    shared.snapshot("round-1")
    report(client, net, "merged")

    joined, merged = net[0](torch.cat(list(sites.values()))).double(), shared.states()["1"]
    gap = abs(merged.variance / joined.var(0).numpy() - 1).max()
    print(f"the first layer's variance of {merged.count} images is off by {gap:.1e}")

    recalibrate(client, net, "site-c", 12 * sites["site-c"])  # Its scanner's gain has broken.
    distances = {site: max(d.distance for d in shared.diff(site).values()) for site in sites}
    for site, distance in distances.items():
        print(f"{site} lies {distance:.2f} deviations from round 1")
    print(f"the outlier is {max(distances, key=distances.get)}")

    shared.merge(sites)
    report(client, net, "merged with it all the same")
    shared.restore("round-1")
    report(client, net, "rolled back")

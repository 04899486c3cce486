from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from swift_airflow import SWIFTMonitor
from tests.support import train_classifier

CHANNELS = ["app", "phone", "shop", "web"]


def make_orders(row_count, seed):
    """Make features and labels. price, tax and total correlate; "phone" has the largest effect."""
    rng = np.random.default_rng(seed)
    price = rng.normal(50, 10, row_count)
    X = pd.DataFrame(
        {
            "price": price,
            "tax": price / 5 + rng.normal(0, 1, row_count),
            "total": price * 1.2 + rng.normal(0, 5, row_count),
            "age": rng.uniform(18, 80, row_count),
            "change": rng.normal(0, 1, row_count),
            "channel": pd.Categorical(rng.choice(CHANNELS, row_count), CHANNELS),
            "region": rng.choice(["north", "south", "west"], row_count),
        }
    )
    margin = (X.price - 50) / 8 + (X.tax - 10) / 4 + (X.total - 60) / 30 + (X.age - 50) / 20
    margin += X.change + 3 * (X.channel == "phone") - 1
    return X, (margin + rng.logistic(size=row_count) > 0).astype(int)


@dataclass
class ShopMonitor:
    """A model of the orders, and its fitted monitor."""

    model: object
    monitor: SWIFTMonitor
    reference_path: str

    def predict(self, X):
        return self.model.predict_proba(X.drop(columns="region"))[:, 1]

    def evaluate(self, X, day="2027-01-04", history=(), **arguments):
        return self.monitor.test(X, day=day, history=list(history), **arguments)


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    X, y = make_orders(4000, 100)
    model = train_classifier(X.drop(columns="region"), y, n_estimators=40)
    settings = {"segment_by": ["region"], "decision_threshold": 0.5, "background_size": 50}
    monitor = SWIFTMonitor(model, name="shop", **settings)
    monitor.fit(*make_orders(12_000, 101), periods=np.arange(12_000) // 1000)
    return ShopMonitor(model, monitor, monitor.save(tmp_path_factory.mktemp("shop") / "reference"))

"""Puts a scikit-learn model behind `@rp.kernel`, and batches its callers.

A forest takes about as long over one row as over a hundred, so batching is nearly all gain.
"""

import asyncio

import numpy as np
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import repertory as rp


async def main():
    train, test, train_labels, labels = train_test_split(
        *load_digits(return_X_y=True), random_state=0
    )
    forest = RandomForestClassifier(30, random_state=0)

    @rp.kernel
    def fit(images, digits):
        forest.fit(images, digits)

    async with rp.open_runtime() as runtime:
        await runtime.run(fit, train, train_labels)  # The event loop stays free meanwhile.

        # Nobody can look into a kernel, so it is our word that each row is treated by itself.
        async with runtime.batcher(rp.kernel(forest.predict), assume_independent=True) as batcher:
            answers = await asyncio.gather(*(batcher.run(image[None]) for image in test))
            batches = batcher.statistics().batches
    accuracy = np.mean(np.concatenate(answers) == labels)
    print(f"{len(answers)} calls in {batches} batches, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    asyncio.run(main())

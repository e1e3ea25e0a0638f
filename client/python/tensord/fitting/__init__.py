"""What is behind `Trainer.fit`.

`loop` takes the steps of each epoch, and finds where to resume. The other modules serve it:

    data        reads an epoch's batches from arrays or from an iterable
    epochs      counts places in the data, and the steps between them
    steps       keeps the next step waiting on the server while one runs
    validation  the loss on other data, and the weights that had the lowest
    schedule    warm-up and decay of the learning rate
    history     what `fit` returns, and its plot; progress is the bar that it shows meanwhile
"""

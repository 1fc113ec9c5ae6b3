"""The `fused` variant on CPU, written as numba kernels over explicit SIMD vectors.

It never holds all the logits. It computes a tile of them that fits in the CPU's cache, reduces
the tile to a few numbers for each row, and moves on. `layout.py` defines the terms that every
file uses (tile, panel, block, part, span), so read its docstring first.

A call for prompt logprobs goes through these files:

1. `driver.py` is the entry point. It gets all the memory for the call from `buffers.py`.
2. `prompt_pass.py` splits the rows into blocks and runs its `scan` kernel on several threads.
3. For each tile, `scan` gets the logits from `projection.py`, adds them to the log-sum-exp with
   `arithmetic.py`, and passes the largest to `selection.py`, which finds the top k.

A call for training goes through these:

1. `driver.py` and `buffers.py`, as above.
2. `training_passes.py` loops over blocks of rows, forward and backward.
3. `training_kernels.py` sweeps the vocabulary, on threads that `tasks.py` keeps in step. It
   computes the logits (again with `projection.py`), the softmax's sums and the logits' gradients.
4. `training_products.py` multiplies those gradients into the gradients of the weight and of the
   hidden states. For bfloat16, `gradient_rounding.py` first rounds them.

Both kinds of call are built on `vectors.py` (the SIMD vector type), `compiling.py` (the decorators
that compile and cache kernels) and `threads.py` (the thread pool).

`driver.py`, `buffers.py`, `layout.py` and `threads.py` must not import numba when they are loaded.
It is slow to import, and neither the other variants nor a prediction of peak memory needs it.
"""

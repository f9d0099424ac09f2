"""Nominal rates of a recent core, disk and GPU. Seconds are for each thing in the comment."""

TASK_SECONDS = 2e-3  # Task.
STAGE_SECONDS = 15e-3  # Further stage.
FILE_SECONDS = 0.5e-3  # Chunk written.
PART_SECONDS = 10e-3  # Part written.
SEEK_SECONDS = 20e-6  # Run of bytes written apart from the last.
WRITE_SECONDS = 1e-9  # Byte written.
ALLOCATE_SECONDS = 0.1e-9  # Byte allocated.
SHARED_STORAGE_SECONDS = 0.15e-9  # Byte read, however many cores share the reading.
DISK_WAIT_SECONDS = 0.1e-9  # Byte read with no arithmetic to hide behind.
NETWORK_SECONDS = 10e-9  # Byte on one connection to an object store.

ARITHMETIC_SECONDS = 0.4e-9  # Entry of a plain elementwise step.
TRANSCENDENTAL_SECONDS = 3e-9  # Entry of one such as exp.
SPECIAL_SECONDS = 30e-9  # Entry of one from outside NumPy.
REDUCE_SECONDS = 1.5e-9  # Entry reduced.
STORE_SECONDS = 3e-9  # Byte of an intermediate written and read back, with a margin for the disk.

SORT_SECONDS = 80e-9  # Entry of a sparse matrix that is sorted and stored.
MERGE_SECONDS = 30e-9  # Entry read back from sorted runs.
GROUP_SECONDS = 12e-9  # Entry of a sparse matrix that is reduced.
BAND_SECONDS = 0.5e-3  # Window of a sparse matrix that is begun.
ENTRY_SECONDS = 2e-9  # Entry visited by a product.
SPARSE_FLOPS = 8e9  # Of a core, in a product of a sparse and a dense matrix.
PAIR_SECONDS = 4e-9  # Pair of entries multiplied in a product of two sparse matrices.

CORE_FLOPS = 100e9  # In single precision.
STEP_SECONDS = 60e-6  # Call of BLAS.
SUM_SECONDS = 0.2e-9  # Byte that Strassen's method adds.

GPU_FLOPS = 50e12
TENSOR_CORE_FLOPS = 300e12
GPU_STEP_SECONDS = 0.5e-3  # Call of cuBLAS.
LINK_SECONDS = 1 / 20e9  # Byte copied to a GPU.
PIN_SECONDS = 0.2e-9  # Byte of pinned memory.

FACTORED_FLOPS = 30e9  # Of a core, in a product with factors.
DECODE_SECONDS = 0.7e-9  # Byte of factors read.
FACTORED_BLOCK_SECONDS = 50e-6  # Block of factors multiplied.

COMPRESS_SECONDS = 15e-9  # Entry compressed.
COMPRESS_BLOCK_SECONDS = 0.1e-3  # Block compressed.
COPY_SECONDS = 2e-9  # Entry copied from a tile into a block.
MODEL_SECONDS = 300e-9  # Byte of a network that is fitted.

SCAN_BLOCK_SECONDS = 1e-3  # Block of scores.
SCORE_SECONDS = 1.5e-9  # Score compared.
GPU_SCORE_SECONDS = 0.01e-9  # The same on a GPU.
CANDIDATE_SECONDS = 60e-9  # Candidate kept or merged.

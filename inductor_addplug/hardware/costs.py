"""What work costs on a GPU, and the sizes at which plans change their mind.

The figures were measured on Hopper cards, and serve every card until another has been measured.
They steer speed, never correctness. What is read from the card itself is in `targets.py`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    # Times, in microseconds. They only rank strategies, so their ratios matter.
    # `benchmarks/calibrate.py` measures most of them.
    # A launch with the buffer that it fills, by who makes it.
    python_launch: float = 12.0
    cpp_wrapper_launch: float = 4.0
    cuda_graphs_launch: float = 1.5
    byte: float = 1 / 2.9e6
    gathered_byte: float = 1 / 5e6
    atomic_entry: float = 8e-6
    atomic_sector: float = 26e-6  # One request carries up to 32 bytes.
    cached_atomic_sector: float = 18e-6
    segment_entry: float = 30e-6
    segment_warp: float = 2.7e-4  # for each tile of rows, though they be empty
    serial_entry: float = 0.07
    serial_load: float = 0.14  # The loads of several operands, or of odd widths, overlap less.
    sort_entry: float = 50e-6
    sorted_entry: float = 10e-6
    radix_entry: float = 50e-6
    sort_latency: float = 10.0  # Its phases wait for one another.
    radix_latency: float = 30.0
    single_launch_program: float = 1e-3

    # So much of the L2 cache keeps a table while other data streams past.
    cached_percent: int = 44

    # Adds. Below this size a launch takes longer than the memory traffic.
    small_add_elements: int = 2**20
    long_row: int = 2**12  # From here on, most flat tiles lie inside one row.
    gapped_row: int = 64  # A shorter row gains nothing from a tile that follows it.
    tiled_row: int = 16  # A shorter row would leave most of a tile of rows unused.

    # Scatters in one launch. Each row reads the index of every entry of its batch.
    single_launch_entries: int = 512
    # Tuning, hoisting and merging of runs pay only from this many entries on.
    large_scatter_entries: int = 2**15
    merged_atomic_elements: int = 2**20  # Fewer entries merge their runs if they hold so many.
    tuned_atomic_elements: int = 2**20
    tuned_segment_elements: int = 2**27  # Its first tile is seldom 5% slower, and slow to compile.

    # Scatters by atomics. A replica is a copy of the accumulator, which spreads contention.
    cheap_replica_cells: int = 2**20  # Filling and summing so many costs about one launch.
    entries_per_replica_row: int = 3  # With fewer, most of a replica would stay empty.
    most_replicas: int = 2048
    replicas_of_growing_rows: int = 4  # The workspace must stay in proportion if rows grow.
    most_shrinking_replicas: int = 256  # So of more than that, a call takes what its rows allow.
    replicas_against_hubs: int = 4
    replicas_worth_a_copy: int = 64  # A scatter that wants more is not run in place.
    contended_entries_per_cell: int = 128
    unknown_bins: int = 2**15  # Rows whose number depends on data may be so few.
    sectors_that_hide_a_launch: int = 6 * 2**20
    entries_that_repay_a_layout: int = 2**20
    entries_per_row_that_repay_padding: int = 32
    stock_loop_elements: int = 2**17  # With fewer, layouts and a second reading cost nothing.
    few_rows: int = 128  # Up to so many, a tile sums each row's entries before its atomics.
    siblings_in_a_launch: int = 16  # Each adds its own code to the kernel.

    # Repeatable histograms, in which each thread has a private replica.
    private_cells: int = 512  # of one replica
    private_replicas: int = 8192
    private_steps: tuple[int, int] = (16, 8192)  # the range of a replica's entries

    # A sort is cheaper than a visit to every row where a large table has few entries.
    sparse_cells: int = 2**22
    sparse_rows_per_entry: int = 16
    sparse_cells_in_place: int = 2**22
    sparse_rows_per_entry_in_place: int = 4
    # That sort is skipped for a call that lies within both of these bounds.
    dense_width: int = 16
    dense_cells_per_entry: int = 16

    # Sorts, and sums over what is sorted.
    counting_programs_per_sm: int = 4
    radix_programs_per_sm: int = 12
    sort_counters: int = 2**12  # Few rows get replicas of their counters, up to about this many.
    long_radix_sort_entries: int = 2**19
    sums_in_a_pass: int = 4  # Each holds a vector in every thread's registers.
    bag_elements: int = 2**24  # ATen's `embedding_bag` takes one launch, and ours two or more.
    sddmm_elements: int = 2**26  # Smaller tables stay cached, so stock's reduction does as well.

    # Scatters that ATen runs under other names. These are estimates, set on the side of ATen.
    sampled_elements: int = 2**24  # of the result of `grid_sample`
    sampled_points_per_pixel: int = 2
    counted_entries: int = 2**22  # of `bincount`
    resampled_elements: int = 2**24  # of the larger side of `interpolate` or a pooling

    # Scans. A scan is left to stock if it is both small and short.
    small_scan_elements: int = 2**16
    short_scan_length: int = 128
    shortest_row: int = 4  # A shorter one leaves most of a thread's vector unused.
    small_transposing_elements: int = 2**19  # Stock's strided accesses then cost next to nothing.
    tuned_scan_elements: int = 2**22
    stock_row_length: int = 8192  # Stock scans a row up to this length at full speed.
    # Few lanes are cut into tiles that look back, from these lengths on.
    split_row_words: int = 2**15
    split_column_length: int = 2**11
    split_transposing_length: int = 2**8  # Each tile of such a walk takes several times as long.
    shared_scan_words: int = 6  # Beyond this, a shared launch costs too many registers.
    # How many lanes, or bytes of lanes, an SM needs to be busy.
    rows_per_sm: int = 2
    stock_columns_per_sm: int = 64
    few_lane_bytes_per_sm: int = 32
    few_scalar_lane_bytes_per_sm: int = 320  # where a thread moves fewer than four lanes at once
    some_lane_bytes_per_sm: int = 96
    many_lane_bytes_per_sm: int = 2048
    summed_states_per_sm: int = 256

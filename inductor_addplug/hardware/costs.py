"""What work costs on a GPU, and the sizes at which plans change their mind.

The figures were measured on Hopper cards, and serve every card until another has been measured.
They steer speed, never correctness. What is read from the card itself is in `targets.py`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    # Times, in microseconds on an H200. They only rank strategies, so their ratios matter.
    launch: float = 5.0  # This includes the host's share.
    byte: float = 1 / 4e6
    atomic_entry: float = 8e-6
    atomic_sector: float = 15e-6  # One request carries up to 32 bytes.
    cached_atomic_sector: float = 12.5e-6
    segment_entry: float = 20e-6
    sort_entry: float = 43e-6
    sort_launches: int = 5

    # So much of the L2 cache keeps a table while other data streams past.
    cached_percent: int = 44

    # Adds. Below this size a launch takes longer than the memory traffic.
    small_add_elements: int = 2**20
    long_row: int = 2**12  # From here on, most flat tiles lie inside one row.
    gapped_row: int = 64  # A shorter row gains nothing from a tile that follows it.
    tiled_row: int = 16  # A shorter row would leave most of a tile of rows unused.

    # Scatters in one launch. Each program reads every entry's index.
    single_launch_entries: int = 512
    single_launch_programs: int = 512
    # Tuning, hoisting, merging of runs and our radix sort pay only from this many entries on.
    large_scatter_entries: int = 2**15

    # Scatters by atomics. A replica is a copy of the accumulator, which spreads contention.
    cheap_replica_cells: int = 2**20  # Filling and summing so many costs about one launch.
    entries_per_replica_row: int = 3  # With fewer, most of a replica would stay empty.
    most_replicas: int = 2048
    replicas_of_growing_rows: int = 4  # The workspace must stay in proportion if rows grow.
    replicas_against_hubs: int = 4
    replicas_worth_a_copy: int = 64  # A scatter that wants more is not run in place.
    contended_entries_per_cell: int = 128
    sectors_that_hide_a_launch: int = 6 * 2**20
    entries_that_repay_a_layout: int = 2**20
    entries_per_row_that_repay_padding: int = 32

    # Repeatable histograms, in which each thread has a private replica.
    private_cells: int = 2**22
    private_replicas: int = 8192
    fewest_private_steps: int = 16
    most_private_steps: int = 1024

    # A sort is cheaper than a visit to every row where a large table has few entries.
    sparse_cells: int = 2**24
    sparse_rows_per_entry: int = 16
    sparse_cells_in_place: int = 2**22
    sparse_rows_per_entry_in_place: int = 4

    # Sorted segments. Each level of partial sums is used from so many entries on.
    partial_sum_levels: tuple[tuple[int, int], ...] = ((64, 32), (4096, 64))  # entries, fan-in
    listed_partial_sums: int = 2**15  # A program for each would cost more than two launches.
    sort_counters: int = 2**12  # Few rows get replicas of their counters, up to about this many.
    long_radix_sort_entries: int = 2**19
    bag_elements: int = 2**24  # ATen's `embedding_bag` takes one launch, and ours two or more.
    sddmm_elements: int = 2**26  # Smaller tables stay cached, so stock's reduction does as well.

    # Scans. A scan is left to stock if it is both small and short.
    small_scan_elements: int = 2**16
    short_scan_length: int = 128
    tuned_scan_elements: int = 2**20
    stock_row_length: int = 8192  # Stock scans a row up to this length at full speed.
    cached_lane_lengths: tuple[int, int] = (2**13, 2**17)
    shared_scan_words: int = 6  # Beyond this, a shared launch costs too many registers.
    # How many lanes, or bytes of lanes, an SM needs to be busy.
    rows_per_sm: int = 2
    stock_columns_per_sm: int = 64
    few_lane_bytes_per_sm: int = 32
    some_lane_bytes_per_sm: int = 96
    many_lane_bytes_per_sm: int = 2048
    chunk_programs_per_sm: int = 4

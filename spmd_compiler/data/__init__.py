"""From the disk to the ranks and back: `distribute`, `distribute_loader` and `write_shards`."""

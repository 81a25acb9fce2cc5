"""What DDP, FSDP2, tensor parallelism and pipelines mean for one rank's tape and memory."""

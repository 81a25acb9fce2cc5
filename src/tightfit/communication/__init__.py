"""ZeRO++ (Wang et al., arXiv:2306.10209) as collectives for FSDP2."""

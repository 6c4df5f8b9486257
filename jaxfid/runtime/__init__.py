"""The process and its machine: devices, hosts, memory, and what is kept between processes."""

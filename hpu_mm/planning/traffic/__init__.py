"""Traffic is the load to plan for: the arrival times and sizes of requests, recorded or synthetic."""

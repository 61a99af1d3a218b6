"""Many copies of a gym environment, stepped together: gymnax's on the devices, and Gymnasium's on the host."""

"""Loading, inspecting and converting pretrained networks."""

"""`in_backward=True`: update weights as their gradients become complete, and free those."""

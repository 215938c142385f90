"""Events with their times, found in long recordings."""

"""The engine `kubernetes`: a pod for each box."""

"""Kernels compute on one device. Nothing here knows a rank."""

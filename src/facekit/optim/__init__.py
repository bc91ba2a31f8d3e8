"""The learning-rate schedule, and optimiser steps on a few rows of a parameter."""

"""The gradient check: does a model's gradient belong to its predictions?"""

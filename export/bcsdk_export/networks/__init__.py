"""PyTorch networks, their training, and their export to ONNX.

Example:
    network = ImageClassifier(load_backbone("resnet50.a1_in1k"), 2, trainable=1, dropout=0.2)
    loader = create_loader([network], images, Augmentation(), view_count=4, seed=0)
    initial_state = network.copy_tail_state()
    for train, validation in folds:
        network.load_tail_state(initial_state)
        fit([network], loader, labels, train, Schedule((Phase(5, 1e-3),)))
        probabilities, features = predict(network, loader, validation)
    graph = to_onnx(network, images.shape[1:])

A custom network is a `Backbone` of `Block`s, the first of which takes three channels.
"""

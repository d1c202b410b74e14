"""TF-Slim's layers and ResNet v1, evaluated eagerly."""

import numpy
import tensorflow as tf


class Slim:
    """Creates each variable on first use, scaled to its input so that activations neither vanish nor explode."""

    def __init__(self, epsilon=1e-5):
        self.variables = {}
        self.epsilon = epsilon
        self.rng = numpy.random.default_rng(0)

    def create_variable(self, name, shape, mean=0.0, std=1.0):
        values = mean + std * self.rng.standard_normal(shape, numpy.float32)
        self.variables[name] = tf.Variable(values, dtype=tf.float32)
        return self.variables[name]

    def save_checkpoint(self, prefix):
        tf.compat.v1.train.Saver(self.variables).save(None, str(prefix), write_meta_graph=False)

    def batch_norm(self, scope, x, gamma_mean=1.0):
        shape = [x.shape[-1]]
        mean_square = float(tf.reduce_mean(x**2))
        mean = self.create_variable(f"{scope}/BatchNorm/moving_mean", shape, 0, 0.2 * mean_square**0.5)
        variance = self.create_variable(f"{scope}/BatchNorm/moving_variance", shape, mean_square, 0.1 * mean_square)
        gamma = self.create_variable(f"{scope}/BatchNorm/gamma", shape, gamma_mean, 0.1 * gamma_mean)
        beta = self.create_variable(f"{scope}/BatchNorm/beta", shape, 0, 0.1)
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, self.epsilon)

    def conv(self, scope, x, channels, kernel_size, stride=1, dilation=1, padding="SAME", output_std=1.0):
        std = output_std / (kernel_size * x.shape[-1] ** 0.5 * float(tf.reduce_mean(x**2)) ** 0.5)
        weights = self.create_variable(f"{scope}/weights", [kernel_size, kernel_size, x.shape[-1], channels], 0, std)
        return tf.nn.conv2d(x, weights, stride, padding, dilations=dilation)

    def conv_bias(self, scope, x, channels, kernel_size, output_std=1.0, dilation=1):
        x = self.conv(scope, x, channels, kernel_size, dilation=dilation, output_std=output_std)
        return x + self.create_variable(f"{scope}/biases", [channels], 0, 0.1 * output_std)

    def dense(self, scope, x, channels):
        std = 1 / (x.shape[-1] * float(tf.reduce_mean(x**2))) ** 0.5
        weights = self.create_variable(f"{scope}/weights", [x.shape[-1], channels], 0, std)
        return x @ weights + self.create_variable(f"{scope}/biases", [channels], 0, 0.1)

    def conv_batch_norm(self, scope, x, channels, kernel_size, stride=1, dilation=1, gamma_mean=1.0):
        """Pads symmetrically at any stride, as Slim's ResNet does."""
        padding = [[0, 0], *[[dilation * (kernel_size // 2)] * 2] * 2, [0, 0]]
        return self.batch_norm(scope, self.conv(scope, x, channels, kernel_size, stride, dilation, padding), gamma_mean)

    def bottleneck(self, scope, x, width, conv1_stride=1, conv2_stride=1, dilation=1):
        """Returns the residual branch of a bottleneck unit."""
        x = tf.nn.relu(self.conv_batch_norm(f"{scope}/conv1", x, width, 1, conv1_stride))
        x = tf.nn.relu(self.conv_batch_norm(f"{scope}/conv2", x, width, 3, conv2_stride, dilation))
        return self.conv_batch_norm(f"{scope}/conv3", x, 4 * width, 1, gamma_mean=0.4)

    def resnet_block(self, scope, x, width, unit_count, first_stride=1, last_stride=1, dilation=1):
        for number in range(1, unit_count + 1):
            unit_scope = f"{scope}/unit_{number}/bottleneck_v1"
            conv1_stride = first_stride if number == 1 else 1
            conv2_stride = last_stride if number == unit_count else 1
            stride = max(conv1_stride, conv2_stride)
            if x.shape[-1] == 4 * width:
                shortcut = x[:, ::stride, ::stride]
            else:
                shortcut = self.conv_batch_norm(f"{unit_scope}/shortcut", x, 4 * width, 1, stride)
            x = tf.nn.relu(shortcut + self.bottleneck(unit_scope, x, width, conv1_stride, conv2_stride, dilation))
        return x

    def resnet_stem(self, scope, x, pool_padding="SAME"):
        x = tf.nn.relu(self.conv_batch_norm(f"{scope}/conv1", x, 64, 7, 2))
        return tf.nn.max_pool2d(x, 3, 2, pool_padding)

    def resnet50_c4(self, scope, x, output_stride=16, pool_padding="SAME"):
        x = self.resnet_block(f"{scope}/block1", self.resnet_stem(scope, x, pool_padding), 64, 3, last_stride=2)
        x = self.resnet_block(f"{scope}/block2", x, 128, 4, last_stride=output_stride // 8)
        return self.resnet_block(f"{scope}/block3", x, 256, 6, dilation=16 // output_stride)

// By default an id is a hash of a name, and the entry's name has the checkout's path in it.
module.exports = { optimization: { moduleIds: 'natural', chunkIds: 'natural' } };

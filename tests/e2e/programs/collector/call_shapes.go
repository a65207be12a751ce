// call_shapes MILLISECONDS: runs nested calls, frameless leaves, stack growth and allocations on one goroutine.
package main

import (
	"os"
	"strconv"
	"time"
)

var sink []byte

//go:noinline
func mixLeaf(value uint32) uint32 {
	return value*2654435761 ^ value>>13
}

//go:noinline
func recurse(depth int, value uint32) uint32 {
	var buffer [100]uint32

	if depth == 0 {
		sink = make([]byte, 64)
		return value
	}
	buffer[value%100] = mixLeaf(value)
	return recurse(depth-1, buffer[depth]+value) + 1
}

func main() {
	duration, _ := strconv.Atoi(os.Args[1])
	for start := time.Now(); time.Since(start) < time.Duration(duration)*time.Millisecond; {
		for i := range 1000 {
			recurse(i%40, uint32(i))
		}
	}
}

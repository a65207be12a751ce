// Command shapes has a hot interface call through a wrapper, a hot function that is too large to be inlined
// without a profile, and nested inlined calls. It has few imports, because a profile recompiles them.
//
// With -ldflags=-X=main.mode=trace, it runs a few rounds between two SIGTRAPs, for the single-stepper.
package main

import (
	"runtime"
	"syscall"
)

var mode string

type shape interface{ area() int }

// These types are not pointers, so an interface calls their methods through wrappers.
type rectangle struct{ width, height int }

type circle struct{ radius int }

func (r rectangle) area() int {
	return scale(r.width) * r.height
}

//go:noinline
func (c circle) area() int {
	return scale(c.radius) * c.radius
}

func scale(value int) int {
	return clamp(value) * 3
}

func clamp(value int) int {
	if value > 40 {
		return value / 7
	}
	return value
}

func mix(hash, value int) int {
	hash = (hash ^ value) * 31
	hash = (hash ^ hash>>7) + value*3
	hash = (hash ^ hash>>11) + value*5
	hash = (hash ^ hash>>13) + value*7
	hash = (hash ^ hash>>17) + value*11
	hash = (hash ^ hash>>19) + value*13
	hash = (hash ^ hash>>23) + value*17
	hash = (hash ^ hash>>29) + value*19
	return hash & 0xffffff
}

//go:noinline
func hashShapes(shapes []shape, hash int) int {
	for _, item := range shapes {
		area := item.area()
		hash = mix(hash, area)
	}
	return hash
}

//go:noinline
func hashRounds(shapes []shape, roundCount int) int {
	hash := 0
	for round := 0; round < roundCount; round++ {
		hash = hashShapes(shapes, hash)
	}
	return hash
}

// The single-stepper traces only the first thread.
func init() {
	runtime.LockOSThread()
}

func main() {
	shapes := make([]shape, 100)
	for index := range shapes {
		if index%10 == 0 {
			shapes[index] = circle{index}
		} else {
			shapes[index] = rectangle{index, 2}
		}
	}
	if mode == "trace" {
		pid := syscall.Getpid()
		syscall.Tgkill(pid, pid, syscall.SIGTRAP)
		hashRounds(shapes[:20], 2)
		syscall.Tgkill(pid, pid, syscall.SIGTRAP)
	}
	println(hashRounds(shapes, 500_000))
}

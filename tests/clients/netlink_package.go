// Asks SYS_GET through github.com/mdlayher/netlink, from goroutines that all hold their sockets at
// once, and counts those that hear 1.
//
// usage: netlink_package GOROUTINES FILES
package main

import (
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/mdlayher/netlink"
)

const (
	netlinkRDMA    = 20
	sysGet         = 5<<10 | 6
	attrCopyOnFork = 93
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func hearsOne(link *netlink.Conn) bool {
	request := netlink.Message{Header: netlink.Header{Type: sysGet, Flags: netlink.Request}}
	reply := must(link.Execute(request))[0]
	for _, attribute := range must(netlink.UnmarshalAttributes(reply.Data)) {
		if attribute.Type == attrCopyOnFork {
			return attribute.Data[0] == 1
		}
	}
	return false
}

func main() {
	goroutines, files := must(strconv.Atoi(os.Args[1])), must(strconv.Atoi(os.Args[2]))
	for i := 0; i < files; i++ {
		must(syscall.Dup(1))
	}
	var opened, finished sync.WaitGroup
	var heard int32
	opened.Add(goroutines)
	finished.Add(goroutines)
	for i := 0; i < goroutines; i++ {
		go func() {
			defer finished.Done()
			link := must(netlink.Dial(netlinkRDMA, nil))
			defer link.Close()
			opened.Done()
			opened.Wait()
			if hearsOne(link) {
				atomic.AddInt32(&heard, 1)
			}
		}()
	}
	finished.Wait()
	fmt.Printf("heard 1 in %d of %d\n", heard, goroutines)
}
